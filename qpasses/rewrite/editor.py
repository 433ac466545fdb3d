"""The one place that changes a graph. It names, types, records, and removes what dies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from qpasses.base.options import Options
from qpasses.graph import fast_edits
from qpasses.graph.constants import is_constant
from qpasses.graph.inference.engine import Inference
from qpasses.graph.names import Names
from qpasses.graph.operators import definition, identity_takes
from qpasses.graph.structure import graphs, subgraphs, use_count, walk
from qpasses.rewrite import provenance
from qpasses.rewrite.builder import Builder
from qpasses.rewrite.observer import Change, Observer
from qpasses.rewrite.recording import Recording
from qpasses.rewrite.refusal import NeedsOpset, Refusal, require
from qpasses.rewrite.steps import Replacement, Step
from qpasses.rewrite.target import Target
from qpasses.runtime.client import Runtime


class Editor:
    _step: Step

    def __init__(
        self,
        model: ir.Model,
        target: Target,
        options: Options,
        runtime: Runtime,
        observers: Sequence[Observer] = (),
    ) -> None:
        self.model, self.target, self.options, self.runtime = model, target, options, runtime
        self.recording = Recording(model, takes_snapshots=options.verify)
        self.history = self.recording.history
        self.inference = Inference()
        self.names = Names(_names_in(model.graph))
        self.edits = 0
        self.stale: set[ir.Node] = set()
        """Nodes whose inputs have changed since they were inferred."""
        self.disturbed: list[ir.Node] = []
        """Nodes near the latest edits, where a rule may now match. The driver empties it."""
        self.unsorted = False
        self.waiting_for_opset: dict[ir.Node, NeedsOpset] = {}
        """Nodes whose preferred lowering needs a later opset, which the manager will move to."""
        self.lowering_refusals: dict[ir.Node, str] = {}
        self._kept = frozenset(options.keep)
        self._observers = observers

    @property
    def step(self) -> Step:
        """The step that is running, to which edits are credited."""
        return self._step

    @step.setter
    def step(self, step: Step) -> None:
        self._step = step
        self.recording.step_begins(step)

    def nodes(self) -> list[ir.Node]:
        """Every node, subgraphs included, producers first. Erased ones get `graph` None."""
        return list(walk(self.model.graph))

    def is_kept(self, node: ir.Node) -> bool:
        return node.name in self._kept

    def wants_lowered(self, node: ir.Node) -> bool:
        """Whether the target objects to the node, and no earlier lowering has laid claim to it."""
        return node not in self.waiting_for_opset and bool(self.target.objection_to(node))

    def refresh(self, node: ir.Node) -> list[ir.Node]:
        """Infer a stale node again; give the users that this makes stale in turn."""
        if node not in self.stale:
            return []
        self.stale.remove(node)
        if not self.inference.infer(node):
            return []
        users = list(node.successors())
        self.stale.update(users)
        return users

    def rewrite(
        self,
        root: ir.Node,
        build: Callable[[Builder], Replacement],
        matched: Sequence[ir.Node] = (),
    ) -> bool:
        """Replace the root's outputs by what `build` returns, unless it declines."""
        b = Builder(root, self.model, self.names, self.inference, self.options)
        matched = matched or [root]
        try:
            results = _pair_up(b, build(b))
            changed = [*matched, *filter(None, map(ir.Value.producer, b.other_replacements))]
            require(not any(map(self.is_kept, changed)), "a matched node is kept")
            self._check_progress(b, results)
            change = Change(self.step, root, matched, b.nodes, results)
            harm = self._harm(change)
            require(not harm, harm or "")
        except Refusal as refusal:
            for node in b.nodes:
                _detach(node)
            self._declined(root, refusal)
            return False
        if b.packed:
            self.recording.packing_begins(b.packed)
        self._announce(change)
        self._commit(b, results, matched)
        return True

    def forward(self, old: ir.Value, new: ir.Value) -> None:
        """Make the nodes that read one value read an equal one, unless the target vetoes it."""
        change = Change(self.step, old.producer(), results={old: new})
        if self._harm(change):
            return
        self._announce(change)
        self._record(old, new.name)
        readers = self._redirect(old, new)
        erased = self._release([old])
        self._credit(readers if erased else [], erased)
        self._count()

    def erase_if_dead(self, value: ir.Value) -> None:
        """Remove the value if nothing reads it, and whatever only it needed."""
        if self._is_dead(value):
            self._announce(Change(self.step, value.producer(), removed=value))
            self._release([value])
            self._count()

    def count_edit(self) -> None:
        """Credit the running step with a change. For a pass that edits the IR directly."""
        if self.step.name not in self.recording.phase.unmarked:
            self.recording.phase.unmarked.append(self.step.name)
        self._count()

    def _count(self) -> None:
        self.edits += 1
        self.recording.count(self.step)

    def _harm(self, change: Change) -> str | None:
        return next(filter(None, (veto(change) for veto in self.target.vetoes)), None)

    def _announce(self, change: Change) -> None:
        self.recording.edit_begins(self.step)
        for observer in self._observers:
            observer.rewriting(change)

    def _is_dead(self, value: ir.Value) -> bool:
        if value.graph is None or use_count(value):
            return False
        if (node := value.producer()) is None:
            return is_constant(value)
        return not any(map(use_count, node.outputs)) and not self.is_kept(node)

    def _check_progress(self, b: Builder, results: dict[ir.Value, ir.Value]) -> None:
        if b.root.op_type in ("Identity", "Constant") and not b.nodes:
            needed = any(
                _needs_own_node(old, new, b) and (new in b.root.inputs or new in b.constants)
                for old, new in results.items()
            )
            require(not needed, "a graph output needs a node of its own")
        copied = [old for old, new in results.items() if _needs_own_node(old, new, b)]
        can_copy = all(identity_takes(old, b.opset) for old in copied)
        require(can_copy, "a graph output needs a node of its own")
        if self.target.objections and not self.step.is_required:
            for node in b.nodes:
                if objection := self.target.objection_to(node):
                    require(self._may_become(b.root, node), f"the result {objection}")

    def _may_become(self, root: ir.Node, illegal: ir.Node) -> bool:
        """An illegal node may turn into another, unless that could be undoing a lowering."""
        if not (objection := self.target.objection_to(root)):
            return False
        made_by = provenance.provenance(root).rules
        lowered = any(step.lowers and step.name in made_by for step in self.target.steps)
        is_alike = (
            illegal.op_type == root.op_type and self.target.objection_to(illegal) == objection
        )
        return not lowered or (is_alike and self.step.name not in made_by)

    def _declined(self, root: ir.Node, refusal: Refusal) -> None:
        if self.step.is_required:
            self.lowering_refusals[root] = str(refusal)
            if isinstance(refusal, NeedsOpset) and self.options.opset is None:
                self.waiting_for_opset[root] = refusal
        for observer in self._observers:
            observer.declined(self.step, root, str(refusal))

    def _commit(
        self, b: Builder, results: dict[ir.Value, ir.Value], matched: Sequence[ir.Node]
    ) -> None:
        root, graph = b.root, b.root.graph
        assert graph is not None
        claims = Counter(results.values())
        for old, new in results.items():
            if _needs_own_node(old, new, b) or (old.is_graph_output() and claims[new] > 1):
                results[old] = b.Identity(new)
        for constant in b.constants:
            graph.register_initializer(constant)
        graph.insert_before(root, b.nodes)
        for node in b.nodes:
            self.model.opset_imports.setdefault(node.domain, 1)
        self.disturbed += walk(b.nodes)
        if b.nodes and b.succeeds_root:
            b.nodes[-1].name, root.name = root.name, b.nodes[-1].name
            b.nodes[-1].doc_string = root.doc_string
            b.nodes[-1].metadata_props.update(root.metadata_props)
        self._keep_notes(b)
        # Ordered, since the order of release decides which nodes the driver visits next.
        built = dict.fromkeys([*b.constants, *(one for node in b.nodes for one in node.outputs)])
        touched = list(b.nodes)
        for old, new in results.items():
            readers = self._substitute(old, new, inherit_name=new in built)
            if new not in built or new.producer() is None:
                touched += readers  # With no new node to carry the record, the readers do.
            built.pop(new, None)
        erased = self._release([*results, *root.outputs, *built])
        _keep_layer_name([node for node in erased if node is not root], b.nodes)
        self._credit(touched, [*matched, *erased], provenance.provenance(root).generation + 1)
        self.unsorted |= bool(b.other_replacements)
        self._count()

    def _keep_notes(self, b: Builder) -> None:
        for section, entry in b.notes:
            self.history.notes.setdefault(section, []).append(entry)
        for old, statement in b.statements.items():
            self.recording.phase.statements[old.name or ""] = statement

    def _credit(self, touched: list[ir.Node], replaced: list[ir.Node], generation: int = 0) -> None:
        rules = dict.fromkeys([*provenance.rules_behind(replaced), self.step.name])
        for node in touched:
            provenance.record(node, rules, generation)

    def _substitute(self, old: ir.Value, new: ir.Value, inherit_name: bool) -> list[ir.Node]:
        readers = self._redirect(old, new)
        takes_name = inherit_name or old.is_graph_output()
        self._record(old, old.name if takes_name else new.name)
        if takes_name:
            name, old.name = old.name, self.names.fresh("replaced")
            if not inherit_name:
                self.recording.replace(new.name, name, ())
            statements = self.recording.phase.statements
            if statement := statements.pop(new.name or "", None):
                statements[name or ""] = statement
            new.name = name
            new.type = new.type or old.type
        if old.is_graph_output():
            fast_edits.replace_output(old, new)
            return [*readers, *filter(None, [new.producer()])]
        return readers

    def _record(self, old: ir.Value, new: str | None) -> None:
        behind = provenance.rules_behind(filter(None, [old.producer()]))
        self.recording.replace(old.name, new, [*behind, self.step.name])

    def _redirect(self, old: ir.Value, new: ir.Value) -> list[ir.Node]:
        readers = []
        for user, position in old.uses():
            fast_edits.set_input(user, position, new)
            readers.append(user)
        self.stale.update(readers)
        self.disturbed += readers
        return readers

    def _release(self, values: Iterable[ir.Value]) -> list[ir.Node]:
        """Remove the values that nothing reads, and what only they needed; give the nodes."""
        pending, erased = list(values), []
        while pending:
            value = pending.pop()
            node, graph = value.producer(), value.graph
            if use_count(value) == 1:
                self.disturbed += value.consumers()  # A rule may have wanted a single reader.
            if graph is None or not self._is_dead(value):
                continue
            if node is None:
                del graph.initializers[value.name or ""]
            else:
                pending += _detach(node)
                fast_edits.remove(node)
                erased.append(node)
        return erased


def _pair_up(b: Builder, replacement: Replacement) -> dict[ir.Value, ir.Value]:
    root = b.root
    given = [replacement] if isinstance(replacement, ir.Value) else replacement
    results = {old: new for old, new in zip(root.outputs, given, strict=False) if new is not None}
    for old in root.outputs if results or not b.other_replacements else ():
        require(old in results or not use_count(old), "an extra output is in use")
    return results | b.other_replacements


def _keep_layer_name(erased: Sequence[ir.Node], built: Sequence[ir.Node]) -> None:
    """Name a layer after the one that it replaces, which is how `--keep` and reports know it."""
    old, new = ([node for node in nodes if definition(node).weight] for nodes in (erased, built))
    if len(old) == len(new) == 1:
        new[0].name = old[0].name


def _needs_own_node(old: ir.Value, new: ir.Value, b: Builder) -> bool:
    """Whether `new` cannot simply take over the name and place of a graph output."""
    if not old.is_graph_output():
        return False
    source = new.producer()
    if source is None:
        return True
    return source not in b.nodes and (new.is_graph_output() or source.graph is not old.graph)


def _detach(node: ir.Node) -> list[ir.Value]:
    """Stop the node and those inside it from reading anything; give what they read."""
    read = [value for value in node.inputs if value is not None]
    fast_edits.clear_inputs(node)
    for subgraph in subgraphs(node):
        for inner in subgraph:
            read += _detach(inner)
            inner.graph = None
    return read


def _names_in(main: ir.Graph) -> Iterable[str | None]:
    for graph in graphs(main):
        yield from graph.initializers
        yield from (value.name for value in graph.inputs)
        for node in graph:
            yield node.name
            yield from (value.name for value in node.outputs)
