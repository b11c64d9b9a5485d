"""Random clicks on awkward models: a pane may refuse with our own message, but never crashes."""

import json
import random

import pytest
import torch
from torch import nn

import hp_explore as hp

# The toolbar's commands start workers and write files.
CONTROLS = "[data-do]:not(input, textarea, form, select, .hpx-run *, .hpx-menu *)"


class Awkward(nn.Module):
    """A module that is called twice, one that makes no call, a tied and an unused weight."""

    def __init__(self):
        super().__init__()
        self.twice, self.skip, self.unused = nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4)
        self.norm, self.tied = nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.tied.weight = self.twice.weight
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x, extra):
        hidden = self.skip(self.twice(self.norm(self.twice(x)))) * self.scale
        hidden[:, 0] += extra["shift"]
        return {"tied": self.tied(hidden), "input": x, "order": hidden.argsort(0)}


class Gated(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        return self._modules[self.name](x).sigmoid() * x


def programs():
    x, linear = torch.randn(4, 4), nn.Linear(4, 4)
    yield hp.trace(Awkward(), (x, {"shift": torch.randn(4)}))
    yield hp.trace(nn.Sequential(Gated("a"), Gated("b"), Gated("a")), (x,))
    yield hp.trace(lambda x: linear(x).sum(), (x,))
    yield hp.trace(nn.Sequential(nn.Identity(), nn.Identity()), (x,))


def click_about(screen, seed, clicks):
    draw, done = random.Random(seed), []
    for _ in range(clicks):
        page = screen.page()
        said = [screen.problem or "", *(found.get_text() for found in page.select(".hpx-problem"))]
        assert not [text for text in said if text.startswith("Internal error")], done
        by_name = {}
        for control in page.select(CONTROLS):
            by_name.setdefault(json.loads(control["data-do"])[0], []).append(control["data-do"])
        names = sorted(by_name)
        weights = [5 if name in ("focus_module", "pick_axis", "open_page") else 1 for name in names]
        done.append(draw.choice(by_name[draw.choices(names, weights)[0]]))
        screen.trigger(done[-1])


@pytest.mark.parametrize("number", range(4))
def test_no_click_crashes_a_pane(open_screen, number):
    program = list(programs())[number]
    click_about(open_screen(program, hp.Plan(hp.Mesh(dp=2, tp=2))), seed=number, clicks=40)
