import json
from pathlib import Path
from typing import Annotated

from typer import Option

from halation.cli.options import AsJson, CfgScale, Ema, MovedBase, MovedTokenizer, NumSteps, Run
from halation.limits import MAX_SAMPLES, MAX_SEED
from halation.terminal import printable


def eval(
    run: Run,
    num: Annotated[int, Option(min=2, max=MAX_SAMPLES, help="Samples in each set; at most half of the dataset.")] = 256,
    cfg_scale: CfgScale = None,
    num_steps: NumSteps = None,
    seed: Annotated[
        int, Option(min=0, max=MAX_SEED, help="Picks the real samples, and the noise of the generated ones.")
    ] = 0,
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
    as_json: AsJson = False,
) -> None:
    """Measure held-out loss, tokenizer PSNR, and Fréchet distances on DINOv2 features and on motion."""
    from halation.evaluate import Sampling, describe, evaluate, open_run

    subject, sampling = open_run(run, ema, data, tokenizer, base, reference), Sampling(cfg_scale, num_steps, seed)
    results = evaluate(subject, num, sampling, features if frechet and dinov2 else None, motion=frechet)
    print(json.dumps(results) if as_json else printable(describe(results)))
