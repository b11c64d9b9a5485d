"""Works out the commands of a launch script, without running anything.

The parser is our own since the libraries for it misread what such scripts are full of: bashlex has
no arrays or arithmetic, and tree-sitter-bash takes the rest of a file into a `# comment` in
backquotes.
"""

from hp_explore.importers.shell.interpreter import Command, Script, read_script
from hp_explore.importers.shell.unknown import readable, unknown_in

__all__ = ["Command", "Script", "read_script", "readable", "unknown_in"]
