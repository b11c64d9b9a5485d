"""`hp-explore report`: the export that is asked for most."""

import argparse

from hp_explore.cli.export import export


def report(options: argparse.Namespace) -> int:
    return export(argparse.Namespace(**vars(options), format="report"))
