"""`Hardware`: the figures of one device and its links."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass

from hp_explore.cost.hardware.figures import FIGURES, read_figure
from hp_explore.cost.hardware.measurements import Measurement, merged, read_row
from hp_explore.errors import PlanError
from hp_explore.plan.fields import at, saying_where, short, text

_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


@dataclass(frozen=True)
class Hardware:
    """One device and its links, in bytes and seconds. Bandwidths are per device, one way.

    A figure may be given as text with a unit, such as "80 GB" or "400 Gb/s".
    """

    name: str = "custom"
    _: KW_ONLY
    flops: float  # Dense, on 16-bit values.
    memory: float
    memory_bandwidth: float
    link_bandwidth: float  # To the devices of its own node.
    network_bandwidth: float  # To other nodes.
    node_size: int = 8  # Devices in a node; consecutive ranks share one.
    point_to_point: bool = False  # A node has no switch: each pair has its share of the links.
    float32_share: float = 1 / 16  # Of `flops`, without tensor cores.
    float64_share: float = 1 / 16
    fp8_speedup: float = 0  # 0 for a card without 8-bit products.
    multiprocessors: int = 132
    # The rest is measured, or fitted to measurements. Shares are of the data sheet's figures.
    efficiency: float = 0.78  # Of `flops`, for a large product on its own.
    sustained: float = 0.9  # The share of that rate which lasts under a training step's load.
    memory_efficiency: float = 0.9
    launch_seconds: float = 3e-6  # The least that a kernel takes.
    attention_efficiency: float = 0.6  # Of `flops`, for the best kernel on heads of 128.
    flash_2_efficiency: float = 0.4  # The same for FlashAttention-2.
    softmax_features: float = 90  # A score's softmax takes as long as products over this many.
    attention_launch_seconds: float = 12e-6
    link_efficiency: float = 0.75
    network_efficiency: float = 0.9
    switch_speedup: float = 1  # Of an all-reduce in a node, where the switches do the sums.
    collective_launch_seconds: float = 6e-6
    link_latency: float = 1e-6  # For each hop of a ring.
    network_latency: float = 5e-6
    ramp_bytes: float = 10.8e6  # What a large collective loses while it gathers speed.
    collectives: tuple[Measurement, ...] = ()  # They correct the model of the links.

    def __post_init__(self) -> None:
        with saying_where(), at("name"):
            text(self.name, "a name")
        for name, figure in FIGURES.items():
            object.__setattr__(self, name, read_figure(name, getattr(self, name), figure))
        if (flag := _FLAGS.get(str(self.point_to_point).lower())) is None:
            with saying_where(), at("point_to_point"):
                raise PlanError(f"Expected true or false; got {short(self.point_to_point)}.")
        object.__setattr__(self, "point_to_point", flag)
        given, rows = self.collectives, []
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        for index, row in enumerate(given if is_list else [given]):
            with saying_where(), at("collectives", index):
                rows.append(read_row(row))
        object.__setattr__(self, "collectives", merged(rows))

    def __hash__(self) -> int:
        # It is a cache key for every call, so hundreds of rows are not hashed.
        return hash((self.name, self.flops, self.network_bandwidth, self.collectives[-1:]))
