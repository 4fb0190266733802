"""The features that a CPU's name implies."""

import re
from collections.abc import Sequence

import llvmlite.binding as llvm


def implied_features(triple: str, cpu: str, candidates: Sequence[str]) -> list[str]:
    """llvmlite has no way to ask. But LLVM inlines a function only into one with all its features.

    So each candidate gets a function that needs it, and the calls that are left tell the answer.
    """
    lines = [f'target triple = "{triple}"', "declare void @effect()"]
    for number, feature in enumerate(candidates):
        needs = f'"target-features"="+{feature}" "tune-cpu"="generic"'
        has = f'"target-cpu"="{cpu}" "tune-cpu"="generic"'
        lines += [
            f"define void @needs{number}() {needs} {{ call void @effect() ret void }}",
            f"define void @has{number}() {has} {{ call void @needs{number}() ret void }}",
        ]
    llvm.initialize_all_targets()
    machine = llvm.Target.from_triple(triple).create_target_machine()
    module = llvm.parse_assembly("\n".join(lines))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    left = set(map(int, re.findall(r"call void @needs(\d+)", str(module))))
    return [feature for number, feature in enumerate(candidates) if number not in left]
