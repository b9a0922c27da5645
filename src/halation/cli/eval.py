import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from halation.cli.options import AsJson, CfgScale, Ema, MovedBase, MovedTokenizer, NumSteps, Renames, parse_renames
from halation.errors import HalationError
from halation.limits import MAX_NUM, MAX_SAMPLES, MAX_SEED, MAX_STEPS
from halation.terminal import printable


def eval(
    run: Annotated[Path, Argument(help="A run folder or, with --env, an export.")],
    num: Annotated[
        int, Option(min=2, max=MAX_SAMPLES, help="Samples in each set, up to half of the data; a policy's chunks.")
    ] = 256,
    cfg_scale: CfgScale = None,
    num_steps: NumSteps = None,
    seed: Annotated[int, Option(min=0, max=MAX_SEED, help="Picks the real samples, the noise and the episodes.")] = 0,
    ema: Ema = True,
    data: Annotated[
        Path | None, Option(help="The run's dataset if it has moved, or the folder that holds its sources.")
    ] = None,
    tokenizer: MovedTokenizer = None,
    base: MovedBase = None,
    features: Annotated[str, Option(help="A DINOv2 model: a folder or a Hugging Face id.")] = "facebook/dinov2-small",
    frechet: Annotated[bool, Option(help="Without it nothing is generated, and DINOv2 is not needed.")] = True,
    dinov2: Annotated[bool, Option(help="Without it only the motion is compared, which needs no download.")] = True,
    reference: Annotated[
        Path | None, Option(help="Other captioned data to compare with, such as for a run on prompts alone.")
    ] = None,
    env: Annotated[
        str | None,
        Option(help="A Gymnasium environment for a policy, as ID or module:ID. The next five need it."),
    ] = None,
    episodes: Annotated[int | None, Option(min=1, max=MAX_NUM, help="50 by default.")] = None,
    max_steps: Annotated[
        int | None,
        Option(min=1, max=MAX_STEPS, help="Of an episode. The environment's limit by default, or 1000."),
    ] = None,
    actions_per_chunk: Annotated[
        int | None, Option(min=1, max=MAX_STEPS, help="Run so many before looking again. All by default.")
    ] = None,
    prompt: Annotated[str | None, Option(help="The instruction, in place of the observations' own.")] = None,
    rename: Renames = None,
    as_json: AsJson = False,
) -> None:
    """Measure held-out loss, tokenizer PSNR, Fréchet distances, and a policy's action error and success rate."""
    from halation.evaluate import Sampling, describe, evaluate, open_run
    from halation.evaluate.results import evaluate_export
    from halation.evaluate.rollouts import Trial
    from halation.run.export_record import RECORD_FILE
    from halation.run.saved import open_saved

    of_env = {"episodes": episodes, "max_steps": max_steps, "actions_per_chunk": actions_per_chunk, "prompt": prompt}
    given: dict[str, Any] = {name: value for name, value in (of_env | {"rename": rename}).items() if value is not None}
    if given and env is None:
        raise HalationError(f"--{next(iter(given)).replace('_', '-')} is for episodes in an environment; add --env ID")
    trial = Trial(env, renames=parse_renames(given.pop("rename", None)), **given) if env is not None else None
    sampling = Sampling(cfg_scale, num_steps, seed)
    if trial and (run.expanduser() / RECORD_FILE).is_file() and not (data or reference):
        results = evaluate_export(open_saved(run, tokenizer, base), ema, sampling, trial)
    else:
        subject = open_run(run, ema, data, tokenizer, base, reference)
        results = evaluate(subject, num, sampling, features if frechet and dinov2 else None, frechet, trial)
    print(json.dumps(results) if as_json else printable(describe(results)))
