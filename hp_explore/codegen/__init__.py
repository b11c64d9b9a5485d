"""The per-rank program as Python source: each module's forward, and a standalone file."""

from typing import TYPE_CHECKING

from hp_explore.codegen.emit.listing import Forward, Line

if TYPE_CHECKING:
    from hp_explore.codegen.generated import Generated
    from hp_explore.inference.steps import RankProgram

__all__ = ["Forward", "Line", "generate"]


def generate(rank_program: "RankProgram") -> "Generated":
    """Its code, made as far as it is asked for, and kept for as long as the program is."""
    # Imported here, so that the source index can be used without torch.
    from hp_explore.codegen.generated import Generated

    if "_generated" not in vars(rank_program):
        vars(rank_program)["_generated"] = Generated(rank_program)
    return vars(rank_program)["_generated"]
