"""Have the vendors' compilers judge `check` and `legalize`: `make judges`, or

    python -m tools.judges [GROUP[=PART] ...]

PART picks cases: "ops=rk3588 int16", models=snake, tasks=whisper, random=0:20 or scale=kokoro.
"""

import argparse
import sys
from functools import partial

from tools.judge_deployments import judge_deployments
from tools.judge_rewrites import judge_networks, judge_ops
from tools.judge_scale import judge_scale
from tools.judge_tasks import judge_tasks
from tools.judge_whole_models import judge_random_models, judge_real_models
from tools.random_blocks import random_network

GROUPS = {
    "ops": judge_ops,
    "networks": judge_networks,
    "models": judge_real_models,
    "tasks": judge_tasks,
    "random": judge_random_models,
    "blocks": partial(judge_random_models, make=random_network),
    "deploy": judge_deployments,
    "scale": judge_scale,
}


def main() -> int:
    parser = argparse.ArgumentParser(description="Judge Tilewise by the vendors' compilers.")
    parser.add_argument("groups", nargs="*", metavar="GROUP[=PART]", help=", ".join(GROUPS))
    chosen = [word.partition("=") for word in parser.parse_args().groups or GROUPS]
    if unknown := [name for name, _, _ in chosen if name not in GROUPS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(GROUPS)}")
    all_passed = True
    for name, _, part in chosen:
        results = []
        for passed, text in GROUPS[name](part):
            print(f"{'ok  ' if passed else 'FAIL'} {text}", flush=True)
            results.append(passed)
        print(f"{name}: {sum(results)} of {len(results)} passed\n", flush=True)
        all_passed &= bool(results) and all(results)
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
