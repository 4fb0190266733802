"""Where an op lands, given a target, a toolchain version and a quantized type."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tilewise._errors import BadValueError
from tilewise.targets.catalog import TargetLike, load_target
from tilewise.targets.limits import OPERANDS, Argument
from tilewise.targets.target import PROBLEM_STATUSES, Fact, Scheme, Target, Version

MIXED = "mixed"


@dataclass(frozen=True)
class Verdict:
    """A status (npu, cpu, unsupported, broken or unknown), why, and who says so."""

    status: str
    reason: str = ""
    source: str = ""

    @property
    def is_problem(self) -> bool:
        return self.status in PROBLEM_STATUSES


@dataclass(frozen=True)
class Deployment:
    """A target with the user's choices. Make one with `deploy`."""

    target: Target
    version: Version | None
    dtype: str
    avoid: frozenset[str] = frozenset()
    # In mixed precision, the nodes of these names run in `wide_dtype`, and the others in `dtype`.
    wide_dtype: str | None = None
    wide_nodes: frozenset[str | None] = frozenset()
    # Where the model is cut into stages, the nodes of these names are in the CPU's, in float.
    on_host: frozenset[str | None] = frozenset()

    @property
    def quantize(self) -> str:
        """As --quantize names it."""
        return self.dtype if self.wide_dtype is None else MIXED

    def widened(self, nodes: Iterable[str | None]) -> Deployment:
        return replace(self, wide_nodes=frozenset(nodes))

    def at(self, node: str | None) -> Deployment:
        """The deployment that holds for the node of this name."""
        if self.wide_dtype is None or node not in self.wide_nodes:
            return self
        return Deployment(self.target, self.version, self.wide_dtype, self.avoid)

    @property
    def scheme(self) -> Scheme:
        return self.target.schemes[self.dtype]

    @property
    def toolchain(self) -> str:
        """Its name and version, as in "Pulsar2 3.3"."""
        name = self.target.toolchain.name
        return name if self.version is None else f"{name} {self.version}"

    def avoids(self, op: str) -> bool:
        return any(op.lower() == avoided.lower() for avoided in self.avoid)

    def runs(self, op: str, arguments: Mapping[str, Argument] | None = None) -> bool:
        """Whether the op is known to run on the NPU, so that a rewrite may emit it."""
        return self.judge(op, arguments).status == "npu"

    def judge(self, op: str, arguments: Mapping[str, Argument] | None = None) -> Verdict:
        """The verdict on a node. Without `arguments`, it is taken to keep within every limit."""
        if self.avoids(op):
            return Verdict("unsupported", "named by --avoid")
        verdict = self._apply(self.target.ops.get(op.lower(), ()), arguments or {})
        if verdict is not None:
            return verdict
        if self.target.unlisted == "unknown":
            return Verdict("unknown", f"the target file of {self.target.name} has no fact on it")
        return Verdict("unsupported", f"not among the ops listed for {self.target.name}")

    def judge_pattern(self, pattern: str, form: str, ops: Iterable[str] = ()) -> Verdict | None:
        """The verdict on a group of nodes, if the toolchain treats this form of it as one op."""
        arguments = {"form": Argument((form,)), "ops": Argument(tuple(ops))}
        facts = self.target.patterns.get(pattern.lower(), ())
        fitting = (fact for fact in facts if all(limit.holds(arguments) for limit in fact.limits))
        return self._apply(tuple(replace(fact, limits=()) for fact in fitting), arguments)

    def upgrade_for(self, op: str, arguments: Mapping[str, Argument]) -> Version | None:
        """The first later version of the toolchain that runs the node."""
        for version in self.target.toolchain.versions:
            later = self.version is not None and version > self.version
            if later and replace(self, version=version).runs(op, arguments):
                return version
        return None

    def _apply(self, facts: tuple[Fact, ...], arguments: Mapping[str, Argument]) -> Verdict | None:
        """The last fact that covers the node holds. The reason tells what would have run."""
        held = None
        missed: list[Fact] = []
        for fact in reversed(facts):
            if not fact.covers(self.version, self.dtype) or not _is_about(fact, arguments):
                continue
            broken = tuple(limit for limit in fact.limits if not limit.holds(arguments))
            if not broken:
                held = fact
                break
            if fact.status == "npu":
                missed.insert(0, replace(fact, limits=broken, when=()))
        conditions = ", or if ".join(_conditions(fact) for fact in missed)
        if held is None:
            reason = f"runs on the NPU of {self.target.name} only if {conditions}"
            return Verdict("unsupported", reason, self._source(missed[0])) if missed else None
        reason = self._explain(held)
        if missed and held.status != "npu":
            reason += f"; it runs on the NPU if {conditions}"
        return Verdict(held.status, reason, self._source(held))

    def board_refuses(self, op: str) -> str:
        """If a layer of this op on the CPU keeps the model from loading, a clause that says so."""
        if op.lower() not in map(str.lower, self.target.toolchain.fatal_on_cpu):
            return ""
        return ", and users report that the board won't load such a model"

    def _source(self, fact: Fact) -> str:
        return self.target.sources.get(fact.source, fact.source)

    def _explain(self, fact: Fact) -> str:
        name = self.target.name
        setting = f"{name} in {self.dtype}" if fact.dtypes else name
        reason = {
            "npu": f"runs on the NPU of {setting}",
            "cpu": f"{self.toolchain} leaves it to the CPU on {setting}",
            "unsupported": f"{self.toolchain} cannot build it for {setting}",
            "broken": f"listed for {setting}, but {self.toolchain} fails to build it",
            "unknown": f"not settled for {setting}",
        }[fact.status]
        if fact.operands:
            reason += f" where it computes on {' or '.join(fact.operands)}"
        if fact.when or fact.limits:
            reason += f" when {_conditions(fact)}"
        if fact.note:
            reason += f" ({fact.note})"
        return reason + (self.board_refuses(fact.op) if fact.status == "cpu" else "")


def _is_about(fact: Fact, arguments: Mapping[str, Argument]) -> bool:
    if not all(condition.is_met(arguments) for condition in fact.when):
        return False
    if not fact.operands:
        return True
    return any(dtype in fact.operands for dtype in arguments.get(OPERANDS, Argument()).values or ())


def _conditions(fact: Fact) -> str:
    return " and ".join(map(str, (*fact.when, *fact.limits)))


def deploy(
    target: TargetLike,
    *,
    toolchain: str | None = None,
    quantize: str | None = None,
    avoid: Iterable[str] = (),
) -> Deployment:
    """Settle the user's options: by default the newest toolchain and the target's own type."""
    chip = load_target(target)
    if toolchain is None:
        version = max(chip.toolchain.versions, default=None)
    else:
        version = Version.parse(str(toolchain))
    dtype = chip.default_type if quantize is None else str(quantize).lower()
    mix, wide = mixed_types(chip), None
    if dtype == MIXED and mix is not None:
        dtype, wide = mix
    if dtype not in chip.schemes:
        choices = ", ".join([*chip.schemes, *([MIXED] if mix else [])])
        raise BadValueError(f"{chip.name} cannot quantize to {quantize}. Choose from {choices}.")
    words = [avoid] if isinstance(avoid, str) else avoid
    names = frozenset(name for word in words for name in str(word).replace(",", " ").split())
    return Deployment(chip, version, dtype, names, wide)


def mixed_types(chip: Target) -> tuple[str, str] | None:
    """The 8-bit and the 16-bit type of mixed precision. One with a caveat is the last choice."""
    narrow = [dtype for dtype in (chip.default_type, *chip.schemes) if dtype.endswith("8")]
    wide = [dtype for dtype in chip.schemes if dtype.endswith("16")]
    if not (narrow and wide):
        return None
    alike = narrow[0].replace("8", "16")
    return narrow[0], min(
        wide, key=lambda dtype: (bool(chip.schemes[dtype].caveat), dtype != alike)
    )
