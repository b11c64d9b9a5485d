"""Rules for users' own operators: registered, printed, refused and guessed."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import hp_explore as hp
from hp_explore.rule_guessing.guess import guess_rule
from hp_explore.rules import rule_for, rule_text
from hp_explore.rules.examples import example_of
from tests.support.calls import checked, free, leaf, moves, rand

MATMUL, ROWS_AND_INNER = "i k, k j -> i j", ["[dp, tp]", "[tp, _]"]


@torch.library.custom_op("rule_tests::product", mutates_args=())
def library_product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


library_product.register_autograd(
    lambda ctx, grad: (grad @ ctx.saved_tensors[1].T, ctx.saved_tensors[0].T @ grad),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T, x.T @ grad


class NormalisedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm(dim=-1, keepdim=True)


def plain_product(x, w):
    return x @ w


def only_call(fn, *args):
    (call,) = hp.trace(fn, args).calls
    return call


@pytest.mark.parametrize(
    ("registered", "called"),
    [
        (library_product, library_product),
        (library_product, torch.ops.rule_tests.product),
        (torch.ops.rule_tests.product.default, library_product),
        (Product, Product.apply),
        (Product.apply, Product.apply),
        (plain_product, plain_product),
    ],
)
def test_a_rule_lets_a_users_operator_be_split_inside_a_function(registered, called):
    args = (leaf(5, 6), leaf(6, 3))
    hp.register_rule(registered, MATMUL)
    assert free(lambda x, w: called(x, w), args, ROWS_AND_INNER, dp=2, tp=4) == "[dp, _] sum(tp)"
    assert rule_text(only_call(called, *args).op) == MATMUL


def test_a_rule_applies_to_a_program_traced_earlier_and_can_be_removed():
    program = hp.trace(library_product, (rand(4, 8), rand(8, 2)))
    plan = hp.Plan(hp.Mesh(dp=2, tp=4), inputs=ROWS_AND_INNER)
    counts = []
    for signature in (None, MATMUL, None):
        hp.register_rule(library_product, signature)
        counts.append(len(hp.infer(program, plan).collectives))
    assert counts == [2, 0, 2]


def test_an_estimate_follows_a_rule_that_is_replaced():
    operand = torch.empty(8192, 8192, device="meta")
    program, plan = hp.trace(torch.mm, (operand, operand.clone())), hp.Plan(hp.Mesh(tp=2))
    with_arithmetic = hp.infer(program, plan).cost().seconds
    hp.register_rule(torch.mm, "_ _, _ _ -> _ _")  # A signature says nothing of arithmetic.
    assert hp.infer(program, plan).cost().seconds < with_arithmetic / 2


def test_a_function_with_a_rule_may_leave_torch_and_is_itself_again_after_the_trace():
    factor = 3

    def through_numpy(x, *, shift=1.0):
        return torch.from_numpy(x.numpy().cumsum(-1) * factor + shift)

    code = through_numpy.__code__
    hp.register_rule(through_numpy, "... n -> ... n | whole(n)")
    assert free(lambda x: through_numpy(x) + 1, (rand(7, 3),), ["[tp, _]"]) == "[tp, _]"
    assert through_numpy.__code__ is code


def test_functions_of_one_name_keep_their_own_rules_and_leave_torchs_alone():
    def relu(x):
        return x.cumsum(0)

    one, other = (lambda x: x * 2), (lambda x: x.cumsum(0))
    hp.register_rule(other, "_ -> _")
    hp.register_rule(one, "n -> n")
    hp.register_rule(relu, "_ -> _")
    for fn, expected in [(one, []), (other, ["all_gather"]), (relu, ["all_gather"]), (F.relu, [])]:
        assert moves(fn, (rand(8),), ["[tp]"]) == expected


def test_a_wrong_rule_makes_the_run_fail_at_its_call():
    def centre(x):
        return x - x.mean()

    hp.register_rule(centre, "n -> n")
    program = hp.trace(lambda x: centre(x.exp()).tanh(), (rand(8),))
    run = hp.infer(program, hp.Plan(hp.Mesh(tp=2), inputs=["[tp]"])).run()
    assert not run.ok and run.mismatch.call is program.calls[1]


def test_a_rule_that_is_wrong_only_backwards_fails_a_backward_run():
    hp.register_rule(NormalisedGradient, "... -> ...")
    program = hp.trace(NormalisedGradient.apply, (leaf(4, 8),))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(tp=2), inputs=["[_, tp]"]))
    assert sharded.run().ok and not sharded.run(backward=True).ok


@pytest.mark.parametrize(
    ("fn", "signature", "shapes", "layouts", "expected"),
    [
        (torch.mean, "i j -> | mean(i, j)", [(7, 2)], ["[tp, _]"], "[] sum(tp)"),
        (lambda x: x.amax(1), "i j -> i | max(j)", [(2, 3)], ["[_, tp]"], "[_] max(tp)"),
        (torch.mul, "..., ... -> ...", [(4, 1), (3,)], ["[tp, _]", "[_]"], "[tp, _]"),
        (torch.neg, "... -> ... | linear(0)", [(3,)], ["[_] sum(tp)"], "[_] sum(tp)"),
        (lambda x: x.topk(2)[0], "i k -> i k | whole(k)", [(4, 5)], ["[tp, _]"], "[tp, _]"),
        (lambda x: x.view(-1, 2).sum(1), "(n pair=2) -> n | whole(pair)", [(8,)], ["[tp]"], "[tp]"),
        (
            F.linear,
            "k, j k, j -> j | once(2)",
            [(4,), (2, 4), (2,)],
            ["[tp]", None, None],
            "[_] sum(tp)",
        ),
    ],
)
def test_each_clause_means_what_the_manual_says(fn, signature, shapes, layouts, expected):
    def own(*tensors):
        return fn(*tensors)

    hp.register_rule(own, signature)
    assert free(own, [rand(*shape) for shape in shapes], layouts) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("matmul", "i k, k j -> i j | linear(0) linear(1)"),
        ("argsort", "a b -> a b | whole(b)"),
        ("amax", "a b -> a | max(b)"),
        ("mean", "a b -> a | mean(b) linear(0)"),
        ("addmm", "j, i k, k j -> i j | linear(0, 1) linear(0, 2) once(0)"),
        ("flatten", "a b c -> (a=4 b=8 c=16) | linear(0)"),
    ],
)
def test_a_built_in_rule_prints_as_a_signature_that_reads_back(name, text):
    example = example_of(name)
    (call,) = hp.trace(*example).calls
    built_in = rule_for(call.op)
    assert rule_text(call.op) == text
    hp.register_rule(example.fn, text)
    for field in ("operands", "results", "splittable", "reductions", "addends"):
        assert getattr(rule_for(call.op), field) == getattr(built_in, field)


@pytest.mark.parametrize(
    ("signature", "complaint"),
    [
        ("i k, k j", "one ->"),
        ("i i -> i", "stands twice"),
        ("i 3 -> i", "cannot read '3'"),
        ("i -> i | hole(i)", "Did you mean 'whole'"),
        ("i k -> i | max(i)", "max can take k"),
        ("i -> i | linear(1)", "linear can take 0"),
        ("i k -> i | max(k) min(k)", "k is reduced twice"),
        ("i k, k -> i | once(1)", "cannot be added once"),
        ("i k, i -> i | max(k) once(1)", "must be a sum"),
        ("i k -> i, i | mean(k)", "one result"),
        ("i " * 2000, "at most 2,000 characters"),
        (b"i -> i", "one line of text"),
    ],
)
def test_a_malformed_signature_is_refused_and_the_earlier_rule_stays(signature, complaint):
    hp.register_rule(Product, MATMUL)
    with pytest.raises(hp.LayoutError, match=re.escape(complaint)):
        hp.register_rule(Product, signature)
    assert rule_text(only_call(Product.apply, rand(2, 3), rand(3, 4)).op) == MATMUL


@pytest.mark.parametrize(
    ("signature", "complaint"),
    [
        ("i k -> i k", "describes 1 tensor arguments and 1 results, but the call has 2 and 1"),
        ("b i k, k j -> i j", "3 names do not fit a shape of [2, 3]"),
        ("i k, j k -> i j", "has size 3 in one place and 4 in another"),
        ("i (a b), _ j -> i j", "size one"),
    ],
)
def test_a_signature_that_does_not_fit_the_call_says_how(signature, complaint):
    hp.register_rule(Product, signature)
    with pytest.raises(hp.LayoutError, match=f"Product: .*{re.escape(complaint)}"):
        checked(Product.apply, (rand(2, 3), rand(3, 4)), [None, None])


@pytest.mark.parametrize("thing", [torch.nn.ReLU(), torch.nn.ReLU().forward, "relu", None])
def test_only_operators_and_functions_take_a_rule(thing):
    with pytest.raises(hp.LayoutError, match="A rule belongs to a function"):
        hp.register_rule(thing, "i -> i")


def test_any_text_is_a_rule_or_a_layout_error():
    rng, inferred = random.Random(0), 0
    dims = ["i", "j", "k", "_", "...", "(i k=2)", "(j=1 k)", "(_ i)", "(i=0)", "(k=99 j=7)", "é"]
    clauses = ["whole(k)", "max(k)", "mean(k)", "prod(j)", "linear(0, 1)", "once(1)", "sum(i)"]
    junk = [*"(),|=.-> \n\0²٣", "->", "linear(²)", "9" * 30, "_0"]
    shapes = [[(4, 6), (6, 2)], [(0, 6), (6, 1)], [(1, 1), (1, 1)]]
    programs = [hp.trace(Product.apply, [rand(*shape) for shape in pair]) for pair in shapes]
    plan = hp.Plan(hp.Mesh(dp=2, tp=4), inputs=ROWS_AND_INNER)
    for _ in range(3000):
        words = [
            "i",
            "k",
            ",",
            "k",
            "j",
            "->",
            "i",
            "j",
            "|",
            *rng.sample(clauses, rng.randint(0, 2)),
        ]
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(words))
            words[at : at + rng.randint(0, 1)] = [rng.choice(rng.choice([dims, dims, junk, [""]]))]
        try:
            hp.register_rule(Product, " ".join(words))
            hp.infer(rng.choice(programs), plan)
        except hp.LayoutError:
            continue
        inferred += 1
    assert inferred > 300


@pytest.mark.parametrize(
    ("fn", "args", "signature"),
    [
        (Product.apply, (leaf(4, 4), leaf(4, 4)), "a b, b c -> a c | linear(0) linear(1)"),
        (
            F.linear,
            (rand(2, 3), rand(4, 3), rand(4)),
            "a b, c b, c -> a c | linear(0, 2) linear(1, 2) once(2)",
        ),
        (torch.amax, (rand(3, 4), 1), "a b -> a | max(b)"),
        (torch.softmax, (leaf(3, 4), 1), "a _ -> a _"),
        # Each of these passes a careless trial: on tame values, at this size, or forwards.
        (torch.clamp, (rand(4, 4), -1e4, 1e4), "a b -> a b"),
        (torch.triu, (rand(4, 4), -8), "_ _ -> _ _ | linear(0)"),
        (NormalisedGradient.apply, (leaf(3, 4),), "a _ -> a _ | linear(0)"),
    ],
)
def test_a_guess_keeps_only_what_no_trial_refutes(fn, args, signature):
    assert guess_rule(only_call(fn, *args)).signature == signature


def test_a_guess_changes_nothing_until_it_is_registered():
    meta = [torch.empty(shape, device="meta") for shape in [(8192, 4096), (4096, 14336)]]
    call, state = only_call(Product.apply, *meta), torch.get_rng_state()
    before, guess = rule_text(call.op), guess_rule(call)
    assert "guess" in guess.summary and rule_text(call.op) == before != guess.signature
    assert torch.equal(state, torch.get_rng_state())
    assert guess.code == f'hp.register_rule(Product, "{guess.signature}")'
    guess.register()
    args = (leaf(5, 6), leaf(6, 3))
    assert free(Product.apply, args, ROWS_AND_INNER, dp=2, tp=4) == "[dp, _] sum(tp)"


@pytest.mark.parametrize(
    ("fn", "why"), [(F.dropout, "random"), (torch.nonzero, "depend on the data")]
)
def test_no_guess_is_made_where_trials_mean_nothing(fn, why):
    with pytest.raises(hp.RunError, match=why):
        guess_rule(only_call(fn, rand(4, 4)))
