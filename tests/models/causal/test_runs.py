import json
import shutil

import pytest
import torch
from builders import assert_close_losses, assert_same_run, invoke, metric, run_halation, saved_steps, saved_tensors
from models.wan.cases import edited
from ranks import run_on_ranks
from safetensors.torch import load_file, save_file
from wan_pipelines import write_wan_variant

import halation
from halation import HalationError
from halation.callbacks import Callback
from halation.data.shots import from_time, parse_shots
from halation.models.wan.names import to_wan
from halation.parallel.sharding import local, whole

LORA = "model.lora.rank=2"


class Gradients(Callback):
    def __init__(self):
        self.seen, self.storages = [], []

    def on_before_optimizer_step(self, model, optimizer, scheduler, grad_scaler, iteration):
        self.seen.append({name: whole(x.grad).clone() for name, x in model.named_parameters() if x.requires_grad})
        self.storages.append({local(x).data_ptr() for x in model.parameters() if not x.requires_grad})


def gradients_of(config, keys):
    halation.train(config, keys, [gradients := Gradients()])
    return gradients.seen, gradients.storages


@pytest.mark.parametrize(
    ("distils", "keys", "layout"),
    [
        (False, ["model.image_to_video=0.5", "data.global_batch_size=3"], []),
        (False, [LORA, "data.global_batch_size=1"], ["parallel.vae_mode=halo"]),
        (True, [], []),
        (True, [LORA, "model.activation_checkpointing.mode=full", "model.causal.renoise=true"], []),
    ],
    ids=str,
)
def test_two_ranks_that_share_the_tokens_have_the_losses_and_gradients_of_one(
    causal_config, distilling, tmp_path, distils, keys, layout
):
    keys = [*keys, *distilling * distils]
    expected, _ = gradients_of(causal_config, [*keys, f"job.path_local={tmp_path / 'one'}"])
    keys += [*layout, "parallel.sequence_parallel_size=2", f"job.path_local={tmp_path / 'two'}"]
    for found, storages in run_on_ranks(2, gradients_of, causal_config, keys):
        assert len(found) == 4 + 2 * distils
        for ours, theirs in zip(found, expected, strict=True):
            largest = max(x.abs().max() for x in theirs.values())
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * largest)
        assert not distils or storages[1] == storages[2]  # The student's and the critic's shards are one.
    assert_close_losses(tmp_path / "two", tmp_path / "one", 1e-4)


@pytest.mark.parametrize(("distils", "keys"), [(False, ["objective.context_noise=0.2"]), (True, [LORA])], ids=str)
def test_a_killed_run_resumes_bit_for_bit(causal_config, train_causal, distilling, run, tmp_path, distils, keys):
    keys = [*keys, *distilling * distils, "trainer.max_iter=6"]
    kill = "callbacks.kill={_target_: faults.Signal, name: SIGKILL, step: 4}"
    killed = run_halation("train", causal_config, f"job.path_local={run}", *keys, kill, start_new_session=True)
    assert (killed.returncode, saved_steps(run)) == (-9, [2]), killed.stderr
    assert_same_run(train_causal(*keys), train_causal(*keys, run=tmp_path / "whole"))
    assert ("critic_optimizer" in {part for part, _ in saved_tensors(run)}) == distils


def test_an_export_records_its_blocks_and_teaches_a_student(
    causal_config, forced_run, train_causal, distilling, run, tmp_path
):
    invoke("export", forced_run, "--out", export := tmp_path / "export", "--dtype", "float32")
    recorded = json.loads((export / "transformer/config.json").read_text())["_halation"]["causal"]
    assert recorded == {
        "frames_per_block": 2,
        "window_frames": 5,
        "sink_frames": 1,
        "shot_sink": True,
        "shot_offset": 2,
    }
    assert "block-causal" in (export / "README.md").read_text()
    clips = [halation.load(each).generate("A cat", num_steps=2) for each in (export, forced_run)]
    assert (clips[0] == clips[1]).all()

    keys = [*distilling, f"model.pretrained={export}"]
    with pytest.raises(
        HalationError, match=r"trained on blocks of 2 latent frames, and model.causal.frames_per_block is 1"
    ):
        train_causal(*keys, "model.causal.frames_per_block=1")
    expected = train_causal(*keys, "objective.attention=teacher_forced", run=tmp_path / "whole")
    shutil.copytree(export, teacher := tmp_path / "teacher")
    train_causal(*keys, f"objective.teacher={teacher}", "trainer.max_iter=2")
    assert_same_run(train_causal(*keys, f"objective.teacher={teacher.rename(tmp_path / 'moved')}"), expected)
    assert (sorted(metric(run, "train/loss")), sorted(metric(run, "train/critic/loss"))) == ([2, 4], [1, 2, 3, 4])
    invoke("export", run, "--out", student := tmp_path / "student")
    assert halation.load(student).denoiser.recipe[:2] == (4, 1)

    with pytest.raises(HalationError, match=r"holds prompts alone; name .* --reference"):
        invoke("eval", run, "--no-dinov2")
    clips = causal_config.with_name("clips")
    results = json.loads(invoke("eval", run, "--no-dinov2", "--reference", clips, "--num", 2, "--json"))
    assert results["frechet_motion"] > results["frechet_motion_floor"] > 0 and results["num_steps"] == 4


def test_a_teacher_with_an_adapter_must_be_described_and_must_stay_the_same(train_causal, distilling, tmp_path):
    def write_adapter(value):
        pair = {"lora_A": torch.full((2, 24), value), "lora_B": torch.ones(24, 2)}
        save_file({f"blocks.0.attn1.to_q.{name}.weight": x for name, x in pair.items()}, tmp_path / "a.safetensors")

    write_adapter(0.1)
    keys = [*distilling, LORA, f"model.lora.init={tmp_path / 'a.safetensors'}"]
    with pytest.raises(HalationError, match=r"nothing says how that was trained; set objective\.attention"):
        train_causal(*keys)
    train_causal(*keys, "objective.attention=causal", "trainer.max_iter=0")
    write_adapter(0.2)
    with pytest.raises(HalationError, match="teachers' weights"):
        train_causal(*keys, "objective.attention=causal")


def test_ranks_may_not_roll_out_clips_of_different_lengths(causal_config):
    keys = ["job.path_local=run", "objective.kind=dmd", "data.frames=37"]
    with pytest.raises(HalationError, match="from 21 to 37 frames, and ranks"):
        invoke("plan", causal_config, *keys, "--devices", 2, "--hardware", "H100")


def test_a_prefix_opens_every_shot_and_previews_pass_over_marks_beyond_their_end(train_causal, run):
    keys = ["data.caption_prefix=TOK ", "data.frames=13", "data.held_out=0", "trainer.max_iter=1", "data.fps=64"]
    train_causal(*keys, "callbacks.video_preview={every_n: 1, num_steps: 1}")
    captions = [each["caption"] for each in json.loads(invoke("data", run / "config.yaml", "--json"))["samples"]]
    assert [shot.prompt for shot in parse_shots("", captions[1])] == ["TOK A cat", "TOK A dog"]
    assert from_time(captions[2], 0.2) == "TOK A hen[cut 0.100000s]TOK An owl[0.900000s]TOK A bee"
    assert list(run.glob("samples/*.mp4"))


def test_longlives_checkpoints_give_the_weights_that_they_hold(train_causal, distilling, tmp_path):
    base = write_wan_variant(tmp_path / "base", "wan21-t2v-14b", heads=1, head_dim=128)
    weights = load_file(base / "transformer/diffusion_pytorch_model.safetensors")
    wrapped = {f"model._fsdp_wrapped_module.{to_wan(name)}": value + 1 for name, value in weights.items()}
    live = {f"model.{to_wan(name)}": value for name, value in weights.items()}
    rest = {"generator_optimizer": torch.optim.AdamW([torch.zeros(1)]).state_dict(), "step": 600, "critic": live}
    pair = {"lora_A": torch.randn(2, 128), "lora_B": torch.randn(128, 2)}
    adapter = {f"base_model.model.blocks.1.self_attn.q.{name}.weight": value for name, value in pair.items()}
    file = tmp_path / "model.pt"
    parts = [
        "model.variant=wan21-t2v-14b",
        f"model.text_encoder={base}",
        f"tokenizer.path={base}",
        "trainer.max_iter=0",
    ]

    for added, held in enumerate([{"generator": live}, {"generator": live, "generator_ema": wrapped}]):
        torch.save(held | rest, file)
        found = saved_tensors(train_causal(f"model.pretrained={file}", *parts, run=tmp_path / f"run{added}"))
        assert all(found["model", name].equal(value + added) for name, value in weights.items())

    assert train_causal(
        f"model.pretrained={base}",
        *distilling,
        f"objective.teacher={file}",
        "trainer.max_iter=1",
        run=tmp_path / "taught",
    )

    torch.save({"generator_lora": adapter, "critic_lora": {}, "step": 1}, file)
    found = saved_tensors(
        train_causal(f"model.pretrained={base}", LORA, "model.lora.alpha=4", f"model.lora.init={file}", parts[-1])
    )
    assert all(
        found["model", f"blocks.1.attn1.to_q.{name}.default.weight"].equal(value) for name, value in pair.items()
    )
    with pytest.raises(HalationError, match=r"an adapter, which goes under model\.lora\.init"):
        train_causal(f"model.pretrained={file}", *parts, run=tmp_path / "other")

    torch.save({"generator": live, "trap": Trap(mark := tmp_path / "mark")}, file)
    with pytest.raises(HalationError, match="pickled code is never run"):
        train_causal(f"model.pretrained={file}", *parts, run=tmp_path / "other")
    assert not mark.exists()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("distils", [False, True])
def test_a_plan_counts_the_flops_that_the_run_reports(causal_config, train_causal, distilling, run, distils):
    keys = [*distilling * distils, LORA, "model.caption_dropout=0", "trainer.max_iter=8", "trainer.save_iter=8"]
    keys += ["data.held_out=0", "data.global_batch_size=5", "callbacks.mfu={every_n: 8, hit_thres: 0}"]
    planned = json.loads(invoke("plan", causal_config, f"job.path_local={run}", *keys, "--hardware", "H100", "--json"))
    assert sum(planned["flops"].values()) == pytest.approx(
        metric(train_causal(*keys), "mfu/avg_flops_per_step")[8], rel=1e-3
    )


def test_what_does_not_fit_is_refused_before_anything_is_written(train_causal, distilling, wan_variant, run, tmp_path):
    wider = edited(wan_variant("wan21-t2v-14b"), tmp_path / "wider", "transformer/config.json", text_dim=24)
    (blank := tmp_path / "blank.txt").write_text("\n \n")
    (unordered := tmp_path / "unordered.txt").write_text("A [2s] B [1s] C")
    for message, keys in {
        r"\.mp4 has 17 frames, whose 5 latent frames do not fill blocks of 2 .* 13 or 21": ["data.frames=17"],
        "model.causal: window_frames is 3, and must hold the sink of 1": ["model.causal.window_frames=3"],
        "does not fit the student: it takes 24 features of text, and the student 16": [
            *distilling,
            f"objective.teacher={wider}",
        ],
        "does not fit the student: it takes 12 input channels": [
            *distilling,
            f"objective.teacher={wan_variant('wan21-i2v-480p')}",
        ],
        "does not fit the student: it must be a Wan with one": [
            *distilling,
            f"objective.teacher={wan_variant('wan22-t2v-a14b')}",
        ],
        "objective: teacher: .* has no model_index.json": [*distilling, f"objective.teacher={tmp_path}"],
        "needs two experts": [f"model.pretrained={wan_variant('wan22-t2v-a14b')}"],
        "set model.causal.frames_per_block": ["model.causal=null"],
        "set objective.kind to teacher_forcing or dmd": ["objective.kind=flow_matching"],
        "prompts alone, which serves only objective.kind=dmd": distilling[-1:],
        "holds no prompt": [*distilling, f"data.path={blank}"],
        "line 1 has a mark at 1 s after one at 2 s": [*distilling, f"data.path={unordered}", "data.held_out=0"],
        "renoise is for a distilled model": ["model.causal.renoise=true"],
        "objective.student_every": [*distilling, "objective.student_every=0"],
    }.items():
        with pytest.raises(HalationError, match=message):
            train_causal(*keys)
        assert not run.exists()
