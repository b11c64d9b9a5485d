"""A typed call gets shapes that work and keeps something split; made-up numbers stay of use."""

import pytest

import hp_explore as hp
from hp_explore.widgets.gallery import examples
from hp_explore.widgets.gallery.shape_search import with_suitable_tensors

CALLS = [
    "torch.softmax(a @ b, dim=-1)",
    "x @ w",
    "torch.relu(h @ w1 + b1) @ w2",
    "F.conv2d(x, w)",
    "F.embedding(ids, b)",
    "F.cross_entropy(x @ w, labels)",
    "F.layer_norm(h, (32,), gain, shift)",
    "torch.softmax(q @ k.T / math.sqrt(8), dim=-1) @ v",
    "torch.einsum('bhqd,bhkd->bhqk', q, k)",
    "torch.where(mask, p, q)",
    "torch.bmm(a, b)",
    "F.max_pool2d(x, 2)",
    "p[index].view(2, -1)",
    "nn.Linear(32, 4)(h)",
]


def values(screen, name):
    return screen.explorer.program.inputs[name].data


@pytest.mark.parametrize("start", ["matmul", "argsort"])
def test_a_newly_typed_call_works_and_is_split(opened, start):
    screen = opened()
    for call in CALLS:
        screen.send("open_featured", title=start)
        screen.type("Call", call)
        assert (screen.problem, screen.explorer.program.name) == ("", call)
        assert any(layout.split_axes for layout in screen.explorer.sharded.inputs)
        assert "8 ranks match" in screen.text("#status"), call


@pytest.mark.filterwarnings("ignore::UserWarning")  # Of operators that are deprecated or in beta.
def test_an_operator_gets_shapes_that_work_whatever_was_on_screen():
    from hp_explore.rules.examples import operators

    matmul = examples.FEATURED[0].call()
    for operator in operators()[::7]:
        call = matmul.edited(examples.call_of(operator.name).text, {})
        found, program = with_suitable_tensors(
            call, list(call.tensors), [matmul], lambda calls: None
        )
        assert list(program.inputs) == list(found.tensors), call.text


def test_a_name_comes_back_with_its_shape_and_pin(opened):
    screen = opened()
    screen.click("result partial none", "argsort", "x dim 1 tp")
    screen.type("Call", "torch.softmax(a @ b, dim=-1)")
    assert screen.text(".hpx-type").splitlines() == ["f32[8, 16]", "f32[16, 8]", "f32[8, 8]"]
    assert (screen.layout("a"), screen.layout("b")) == ("[dp, tp]", "[tp, _]")


def test_renamed_tensors_keep_their_shapes_and_pins(opened):
    screen = opened()
    screen.fill({"Type of a": "4x12", "Type of b": "12x6"})
    screen.type("Call", "torch.matmul(x, w)")
    assert screen.text(".hpx-type").splitlines() == ["f32[4, 12]", "f32[12, 6]", "f32[4, 6]"]
    assert screen.layout("result") == "[dp, _] sum(tp)"


def test_only_a_shape_that_the_user_never_set_is_changed_and_the_screen_says_so(opened):
    screen = opened()
    screen.type("Call", "torch.bmm(a, b)")
    assert "f32[8, 16] does not suit this call" in screen.notice
    screen.click("Undo")
    screen.type("Type of a", "6x16")
    screen.type("Call", "torch.bmm(a, b)")
    assert "3D" in screen.problem and "empty them" in screen.problem
    screen.fill({"Call": "torch.bmm(a, b)", "Type of a": "", "Type of b": " "})
    assert values(screen, "a").ndim == 3


def test_a_refused_call_has_fields_for_its_tensors_until_it_is_dismissed(opened):
    def fields():
        return {one["name"]: one["value"] for one in screen.select(".hpx-call-editor label input")}

    screen, call = opened(), "a.sum() + c.view(5, 7, 11, 13)"
    screen.type("Call", call)
    assert "c is taken for a tensor" in screen.problem
    assert fields() == {"type a": "f32[8, 16]", "type c": ""}
    screen.send("dismiss")
    assert fields() == {"type a": "f32[8, 16]", "type b": "f32[16, 8]"}
    screen.type("Call", call)
    screen.fill({"Call": call, "Type of c": "5005"})
    assert screen.explorer.program.name == call


@pytest.mark.parametrize(
    ("entry", "resized", "small", "indices"),
    [("embedding", "table", "8x4", "ids"), ("cross_entropy", "logits", "8x2", "labels")],
)
def test_made_up_indices_follow_the_size_that_they_index(opened, entry, resized, small, indices):
    screen = opened()
    screen.click(entry)
    first, large = values(screen, indices), screen.find(f"Type of {resized}")["value"]
    screen.type(f"Type of {resized}", small)
    assert not screen.problem and "8 ranks match" in screen.text("#status")
    screen.click("Plan (YAML)")
    assert opened(plan="plan.yaml").text("#tensors") == screen.text("#tensors")
    screen.type(f"Type of {resized}", large)
    assert values(screen, indices).equal(first)


def test_made_up_numbers_survive_a_small_shape(opened):
    screen = opened()
    screen.click("argsort")
    first = values(screen, "x")
    for shape in ("1x1", "0x4", "i64[2, 2]", "f32[4, 16]"):
        screen.type("Type of x", shape)
    assert values(screen, "x").flatten().sort().values.equal(first.flatten().sort().values)


def test_enter_in_the_search_opens_the_best_match_of_what_was_typed(opened):
    screen = opened(mesh=hp.Mesh(tp=2))
    screen.type("Search operators", "co")
    screen.send("open_first_found", value="conv2d")
    assert screen.explorer.program.calls[0].op.name == "conv2d"
