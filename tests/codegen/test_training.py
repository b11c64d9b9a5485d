"""A job's whole life through both kinds of exported file, on gloo workers, beside one process."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import hp_explore as hp
from tests.support.exported import refused
from tests.support.gloo import on_workers, succeeded
from tests.support.training import (
    RandomRun,
    TinyLm,
    built_on_meta,
    imported,
    text_of,
    whole_state,
)

DP_TP, BOTH = {"dp": 2, "tp": 2}, {"data": "dp", "tensor": "tp"}
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)).to(dtype)


def rows(count=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(count)
    x, target = (torch.randn(count, n, generator=generator) for n in (8, 4))
    return {"input": x.to(dtype), "target": target.to(dtype)}


def mlp_text(format, dtype=torch.float32, **roles):
    return text_of(
        hp.trace(mlp(dtype), rows(8, dtype)["input"]), None, DP_TP, format, **BOTH | roles
    )


def causal_lm(kind="Llama", **config):
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES, **HEADS, **config)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(count=4, length=8):
    ids = torch.randint(50, (count, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "labels": ids.clone(), "use_cache": False}


def same_state(got, model, tolerance=1e-5):
    torch.testing.assert_close(got, dict(model.state_dict()), rtol=0, atol=tolerance)


def steps_by_a_loss_fn(format, folder, optimizer=torch.optim.SGD):
    """The last batch does not divide among the ranks and the microbatches."""
    text = mlp_text(format, zero=3 if format == "torch" else 1, microbatches=2)

    def run(rank):
        with imported(text, DP_TP) as (file, mesh):
            whole, model = mlp(), file.parallelize(mlp(), mesh)
            ours = file.sharded_optimizer(model, optimizer, lr=0.1)
            theirs = optimizer(whole.parameters(), lr=0.1)
            for batch in (rows(8), rows(7)):
                (want := F.mse_loss(whole(batch["input"]), batch["target"])).backward()
                got = file.train_step(model, file.shard_inputs(batch), F.mse_loss)
                assert float(got) == pytest.approx(want.item(), rel=1e-5)
                for each in (ours, theirs):
                    each.step()
                    each.zero_grad()
            same_state(whole_state(file, model, whole, folder), whole)

    return run


def refuses_an_optimizer_that_mixes_elements(folder):
    text = mlp_text("python")

    def run(rank):
        with imported(text, DP_TP) as (file, mesh), refused("Adafactor"):
            file.sharded_optimizer(file.parallelize(mlp(), mesh), torch.optim.Adafactor)

    return run


def steps_with_muon(folder):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 16, False), nn.GELU(), nn.Linear(16, 4, False))

    text = text_of(hp.trace(build(), rows()["input"]), None, DP_TP, "torch", zero=3, **BOTH)

    def run(rank):
        with imported(text, DP_TP) as (file, mesh):
            whole, model, batch = build(), file.parallelize(build(), mesh), rows()
            F.mse_loss(whole(batch["input"]), batch["target"]).backward()
            file.train_step(model, file.shard_inputs(batch), F.mse_loss)
            file.sharded_optimizer(model, torch.optim.Muon, lr=0.1).step()
            torch.optim.Muon(whole.parameters(), lr=0.1).step()
            got, start = whole_state(file, model, whole, folder), build().state_dict()
            for name, want in whole.state_dict().items():  # Muon iterates in bfloat16.
                assert (got[name] - want).norm() < 0.1 * (want - start[name]).norm()

    return run


def keeps_master_weights(format, folder, dtype, **roles):
    """Each update is far below bfloat16's resolution, and all of them must arrive."""
    text = mlp_text(format, dtype, zero=3, **roles)

    def run(rank):
        with imported(text, DP_TP) as (file, mesh):
            model, batch = file.parallelize(mlp(dtype), mesh), rows(8, dtype)
            optimizer = file.sharded_optimizer(model, torch.optim.AdamW, lr=1e-6, weight_decay=0)
            file.train_step(model, file.shard_inputs(batch), lambda y, t: seen.append(y) or y.sum())
            optimizer.step()
            start = mlp(dtype).float()
            for name, got in whole_state(file, model, start, folder).items():
                moved = (got - start.state_dict()[name]).abs()
                torch.testing.assert_close(moved, torch.full_like(moved, 1e-6), rtol=0.1, atol=0)
            assert seen[0].dtype == torch.bfloat16

    seen = []
    return run


def skips_an_overflow_on_every_rank(format, folder):
    text = mlp_text(format, zero=3 if format == "torch" else 2)

    def run(rank):
        with imported(text, DP_TP) as (file, mesh):
            whole, model, batch = mlp(), file.parallelize(mlp(), mesh), rows()
            optimizer = file.sharded_optimizer(model, torch.optim.SGD, lr=0.1)
            scaler = file.GradScaler("cpu", init_scale=1024.0)
            for overflows in (True, False):
                file.train_step(model, file.shard_inputs(batch), F.mse_loss, scaler=scaler)
                if overflows and rank == 3:
                    grad = optimizer.param_groups[0]["params"][0].grad
                    file.local(grad).view(-1)[0] = math.inf
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            F.mse_loss(whole(batch["input"]), batch["target"]).backward()
            torch.optim.SGD(whole.parameters(), lr=0.1).step()
            assert scaler.get_scale() == 512
            same_state(whole_state(file, model, whole, folder), whole)

    return run


def draws_one_model_on_any_mesh(folder):
    plans = [(DP_TP, "torch", {"zero": 3, **BOTH}), ({"tp": 4}, "python", {"tensor": "tp"})]
    program = hp.trace(mlp(), rows()["input"])
    texts = [text_of(program, None, mesh, format, **roles) for mesh, format, roles in plans]

    def build():
        return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))

    def run(rank):
        states = []
        for text, (mesh, format, _) in zip(texts, plans, strict=True):
            with imported(text, mesh) as (file, device_mesh):
                model = built_on_meta(file, device_mesh, build)
                torch.manual_seed(rank)
                file.materialize(model, init=True)
                states.append(whole_state(file, model, mlp(), folder / format))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        weight = states[0]["2.weight"]  # torch draws it within 1 / sqrt(16), the unsharded width.
        assert len(weight.unique()) == weight.numel() and 0.2 < weight.abs().max() <= 0.25

    return run


def takes_any_batch(folder):
    text = text_of(causal_lm(), tokens(), DP_TP, "torch", sequence=True, zero=3, **BOTH)
    assert "GeneratedEngine" not in text
    padded = tokens(5, 11)
    padded["attention_mask"] = (torch.arange(11) < torch.tensor([[3, 11, 7, 2, 9]]).T).long()
    padded["labels"][padded["attention_mask"] == 0] = -100
    packed = tokens(2, 12) | {"position_ids": torch.tensor([[*range(5), *range(7)], [*range(12)]])}
    batches = [tokens(1, 3), padded, packed, tokens() | {"num_items_in_batch": 100}]

    def run(rank):
        with imported(text, DP_TP) as (file, mesh):
            whole, model = causal_lm(), file.parallelize(causal_lm(), mesh)
            for batch in batches:
                (want := whole(**batch).loss).backward()
                got = file.train_step(model, file.shard_inputs(batch))
                assert float(got) == pytest.approx(want.item(), rel=1e-5)
            for name, param in model.named_parameters():
                torch.testing.assert_close(param.grad.full_tensor(), whole.get_parameter(name).grad)

    return run


def loads_and_saves_a_folder(folder, kind, mesh, roles, **config):
    build = functools.partial(causal_lm, kind, **config)
    build().save_pretrained(folder / "in", max_shard_size="20KB")
    text = text_of(build(), tokens(), mesh, "torch", **roles)

    def run(rank):
        with imported(text, mesh) as (file, device_mesh):
            whole, model = build(), built_on_meta(file, device_mesh, build)
            with refused("model.safetensors", FileNotFoundError):
                file.load_pretrained(model, folder / "nowhere")
            file.load_pretrained(model, folder / "in")
            file.train_step(model, file.shard_inputs(tokens()))
            file.sharded_optimizer(model, torch.optim.SGD, lr=1.0).step()
            file.save_pretrained(model, folder / "out", file_bytes=20_000)
        whole(**tokens()).loss.backward()
        torch.optim.SGD(whole.parameters(), lr=1.0).step()
        again = transformers.AutoModelForCausalLM.from_pretrained(folder / "out")
        same_state(dict(again.state_dict()), whole)

    return run


def trains_lora(folder):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(causal_lm(), config)

    causal_lm().save_pretrained(folder / "in")
    text = text_of(build(), tokens(), DP_TP, "torch", zero=3, **BOTH)

    def run(rank):
        with imported(text, DP_TP) as (file, mesh):
            whole, model = build(), built_on_meta(file, mesh, build, True)
            file.load_pretrained(model, folder / "in")
            whole.load_state_dict(whole_state(file, model, whole, folder / "start"))
            optimizer = file.sharded_optimizer(model, torch.optim.SGD, lr=1.0)
            plain = torch.optim.SGD(whole.parameters(), lr=1.0)
            for _ in range(2):  # The first step leaves A as it is, since B is 0.
                file.train_step(model, file.shard_inputs(tokens()))
                whole(**tokens()).loss.backward()
                for each in (optimizer, plain):
                    each.step()
                    each.zero_grad()
            file.save_pretrained(model, folder / "out")
        again = peft.PeftModel.from_pretrained(causal_lm(), folder / "out")
        same_state(dict(again.state_dict()), whole)
        assert again(**tokens()).loss < causal_lm()(**tokens()).loss

    return run


def refuses_one_stages_norm(folder):
    def build():
        return TinyLm(fused=False, tied=False)

    batch, mesh = {"ids": tokens()["input_ids"] % 23, "labels": tokens()["labels"] % 23}, {"pp": 4}
    text = text_of(build(), batch, mesh, "torch", pipeline="pp")

    def run(rank):
        with imported(text, mesh) as (file, device_mesh):
            model = file.parallelize(build(), device_mesh)
            file.train_step(model, file.shard_inputs(batch))
            with refused("one stage's gradients", RuntimeError):
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    return run


def by_format(job, **options):
    name = job.__name__.replace("_", " ") + "".join(f", {x}" for x in options.values())
    return {f"{name}, {x}": functools.partial(job, x, **options) for x in ("torch", "python")}


JOBS = {
    **by_format(steps_by_a_loss_fn),
    **by_format(keeps_master_weights, dtype=torch.bfloat16),
    **by_format(keeps_master_weights, dtype=torch.float32, precision="bf16"),
    **by_format(skips_an_overflow_on_every_rank),
    "Adafactor on plain shards": refuses_an_optimizer_that_mixes_elements,
    "Muon on DTensors": steps_with_muon,
    "first weights": draws_one_model_on_any_mesh,
    "real batches": takes_any_batch,
    "a folder with tied weights": lambda folder: loads_and_saves_a_folder(
        folder, "Llama", DP_TP, {"zero": 3, **BOTH}, tie_word_embeddings=True
    ),
    "a folder with experts": lambda folder: loads_and_saves_a_folder(
        folder, "Mixtral", {"ep": 4}, {"data": "ep", "expert": "ep"}, num_local_experts=4
    ),
    "LoRA": trains_lora,
    "torch's clipping in a pipeline": refuses_one_stages_norm,
}
SEEDS = (1, 2)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    runs = {seed: RandomRun(seed) for seed in SEEDS}
    jobs = {name: make(folder=tmp_path_factory.mktemp("job")) for name, make in JOBS.items()}
    for seed, run in runs.items():
        jobs[seed] = functools.partial(run.on_rank, tmp_path_factory.mktemp("run"))
    return runs, on_workers(4, jobs)


@pytest.mark.parametrize("name", JOBS)
def test_on_four_ranks(finished, name):
    succeeded(finished[1][name])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_run_follows_one_process_through_a_resume(finished, seed):
    finished[0][seed].judge(succeeded(finished[1][seed]))
