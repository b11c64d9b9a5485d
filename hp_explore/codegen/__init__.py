"""The per-rank program as Python source: each module's forward, and a standalone file."""

from typing import TYPE_CHECKING

from hp_explore.codegen.emit.listing import Forward, Line

if TYPE_CHECKING:
    from hp_explore.codegen.generated import Generated
    from hp_explore.inference.steps import RankProgram

__all__ = ["Forward", "Line", "generate"]


def generate(rank_program: "RankProgram") -> "Generated":
    """The code of a per-rank program. It is generated lazily, and cached on the program."""
    # Imported here, so that the source index can be used without torch.
    from hp_explore.codegen.generated import generated_for

    return generated_for(rank_program)
