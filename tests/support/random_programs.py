"""Random programs as source text: nested modules, shared values and writes through views."""

import contextlib
import math

import torch

from hp_explore.capture.patches import plain_control_flow
from tests.support.random_statements import KINDS

SIZES = (1, 2, 2, 3, 4, 4, 4, 5, 6, 6, 8, 12)
MOST_ELEMENTS = 2000
HEADER = """import torch
import torch.nn.functional as F
from torch import nn

DTYPE = torch.{dtype}


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.5, 0.5))
"""


class Writer:
    """Writes one module, and runs each statement to learn the shapes."""

    def __init__(self, rng, classes, header, arguments, depth):
        self.rng, self.classes, self.header, self.depth = rng, classes, header, depth
        self.arguments = [f"x{index}" for index in range(len(arguments))]
        self.scope = dict(zip(self.arguments, arguments, strict=True), self=torch.nn.Module())
        exec(header, self.scope)
        self.names, self.held, self.children = list(self.arguments), [], []
        self.setup, self.lines, self.count = [], [], 0

    def choice(self, *options):
        return self.rng.choice(options)

    def size(self):
        return self.rng.choice(SIZES)

    def value(self, name):
        return eval(name, self.scope)

    def shape(self, name):
        return tuple(self.value(name).shape)

    def dim(self, name):
        ndim = len(self.shape(name))
        return self.rng.randrange(-ndim, ndim)

    def fresh(self):
        self.count += 1
        return f"v{self.count}"

    def any(self):
        """Mostly the latest value, which makes chains; else any, which makes branches."""
        return self.names[-1] if self.rng.random() < 0.55 else self.rng.choice(self.names)

    def prefer(self, name):
        self.names.append(name)

    def attribute(self, expression):
        name = f"self.a{len(self.setup)}"
        exec(f"{name} = {expression}", self.scope)
        self.setup.append(f"{name} = {expression}")
        return name

    def tensor(self, shape, apart_from=None):
        """A value or weight of this shape that is there already, or a new weight or buffer."""
        fitting = [
            name
            for name in self.names + self.held
            if self.shape(name) == shape and not self._shares_memory(name, apart_from)
        ]
        if fitting and self.rng.random() < 0.7:
            return self.rng.choice(fitting)
        data = f"torch.randn({shape}, dtype=DTYPE) * 0.6"
        kinds = [f"nn.Parameter({data})"] * 6 + [
            f"nn.Parameter({data}, False)",
            f"nn.Buffer({data})",
        ]
        self.held.append(self.attribute(self.rng.choice(kinds)))
        return self.held[-1]

    def _shares_memory(self, name, other):
        return other and self.value(name).untyped_storage() is self.value(other).untyped_storage()

    def broadcastable(self, name, apart_from=None):
        shape = self.shape(name)
        if self.rng.random() < 0.4:
            kept = shape[self.rng.randint(0, len(shape)) :]
            shape = tuple(self.choice(size, size, 1) for size in kept)
        return self.tensor(shape, apart_from)

    def indices(self, limit, shape):
        return self.attribute(f"nn.Buffer(torch.randint({limit}, {shape}))")

    def add(self, statement):
        """Keep an expression or a list of one statement if torch accepts it. Gives its name."""
        line = statement[0] if isinstance(statement, list) else f"{self.fresh()} = {statement}"
        known = set(self.scope)
        exec(line, self.scope)
        made = [name for name in self.scope if name not in known and name.startswith("v")]
        for name in made:
            if not 0 < self.scope[name].numel() <= MOST_ELEMENTS or self.scope[name].ndim > 4:
                raise ValueError("out of bounds")
        self.lines.append(line)
        self.names += made
        return self.names[-1]

    def call_module(self, name):
        """Call a new submodule, which may share a weight with this one, or an old one again."""
        for child, shapes, results in self.children:
            if shapes[0] == self.shape(name) and self.rng.random() < 0.5:
                given = [name, *map(self.tensor, shapes[1:])]
                return self._call(child, given, results)
        if self.depth == 2:
            raise ValueError("too deep")
        given = [name, *(self.rng.choice(self.names) for _ in range(self.choice(0, 0, 1, 2)))]
        copies = [self.value(each).clone() for each in given]
        inner = Writer(self.rng, self.classes, self.header, copies, self.depth + 1)
        class_name, results = inner.write(self.rng.randint(1, 4))
        exec("\n".join(self.classes), self.scope)
        child = self.attribute(f"{class_name}()")
        for weight in inner.held:
            theirs = child + weight.removeprefix("self")
            twins = [ours for ours in self.held if self.shape(ours) == self.shape(theirs)]
            twins = [n for n in twins if self.value(n).requires_grad]
            if twins and self.value(theirs).requires_grad:
                self.setup.append(f"{theirs} = {self.rng.choice(twins)}")
            elif self.rng.random() < 0.3:
                self.held.append(theirs)
        self.children.append((child, [self.shape(each) for each in given], results))
        return self._call(child, given, results)

    def _call(self, child, given, results):
        if len(given) > 1 and self.rng.random() < 0.3:
            given = [*given[:-1], f"x{len(given) - 1}={given[-1]}"]
        targets = ", ".join(self.fresh() for _ in range(results))
        return [f"{targets} = {child}({', '.join(given)})"]

    def write(self, statements):
        """Add the class to `classes`. Gives its name, and how many tensors it returns."""
        while len(self.lines) < statements:
            (kind,) = self.rng.choices(list(KINDS), list(KINDS.values()))
            with contextlib.suppress(RuntimeError, ValueError, IndexError, SyntaxError):
                self.add(kind(self, self.any()))
        text = "\n".join(self.lines)
        unused = [n for n in self.names[:-1] if text.count(n) == 1 and self.rng.random() < 0.7]
        extra = [self.rng.choice(self.names)] * (self.rng.random() < 0.15)
        results = [self.names[-1], *unused[-2:], *extra]
        name = f"Block{len(self.classes)}" if self.depth else "Model"
        self.classes.append(
            f"class {name}(nn.Module):\n    def __init__(self):\n"
            + "".join(f"        {line}\n" for line in ["super().__init__()", *self.setup])
            + f"\n    def forward(self, {', '.join(self.arguments)}):\n"
            + "".join(f"        {line}\n" for line in self.lines)
            + f"        return {', '.join(results)}\n"
        )
        return name, len(results)


def random_source(rng):
    """A file that defines `Model` and `inputs()`."""
    header = HEADER.format(dtype=rng.choice(["float64"] * 5 + ["float32"]))
    shapes = [tuple(rng.choices(SIZES, k=rng.choice([1, 2, 2, 2, 3, 3])))]
    while math.prod(shapes[0]) > MOST_ELEMENTS // 4:
        shapes[0] = shapes[0][1:]
    shapes += [
        rng.choice([shapes[0], shapes[0][::-1], shapes[0][1:]]) for _ in range(rng.randrange(3))
    ]
    made = [f"torch.randn({s}, dtype=DTYPE, requires_grad={rng.random() < 0.7})" for s in shapes]
    inputs = f"def inputs():\n    return ({', '.join(made)},)\n"
    scope, classes = {}, []
    exec(header + inputs, scope)
    with plain_control_flow():
        Writer(rng, classes, header, scope["inputs"](), 0).write(rng.randint(2, 10))
    return "\n\n".join([header, *classes, inputs])
