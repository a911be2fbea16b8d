"""The stage that folds BatchNorm and other constant scales and shifts."""

from contextlib import suppress

import onnx_ir as ir

from normfold.analysis import affines, fragile, runtime_fusions
from normfold.analysis.affines import Chain
from normfold.graph import nodes
from normfold.pipeline import modes
from normfold.pipeline.driver import Driver, leave, settle
from normfold.progress import track
from normfold.records import Site
from normfold.remarks import Reason, Refusal
from normfold.rules import absorb, catalog, eval_mode, hidden_constants
from normfold.rules.fold import Fold, Folder
from normfold.target import Target

_ABSORBERS = {*absorb.OF_OUTPUT, "HardSigmoid"}


class FoldStage:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._facts = driver, driver.facts
        self._fragile = fragile.fragile_nodes(self._facts)
        self._barriers = runtime_fusions.protected_nodes(self._facts) | self._fragile
        self._sites: dict[ir.Node, list[Site]] = {}  # The sites that each node still stands for.
        self._added: set[ir.Node] = set()

    def run(self) -> None:
        """One fold can open the way for another. Each removes work, so this ends."""
        for node in self._driver.nodes():
            if modes.is_batch_norm(self._driver, node) and not nodes.is_training(node):
                site = modes.batch_norm_site(self._driver, node)
                if patch := eval_mode.untiled(node, self._facts):
                    with suppress(Refusal):  # The sweep then says why the node stays.
                        (node,) = self._driver.apply(patch)
                        settle(site, "respelled", node.op_type)
                self._sites[node] = [site]
                if node in self._fragile:
                    because = "other rounding could tip exact values over a later step or division"
                    leave(site, Refusal(Reason.EXACT_VALUES, because))
        while self._sweep():
            pass
        if self._driver.target is Target.ONNXRUNTIME:
            self._store_hidden_constants()

    def _store_hidden_constants(self) -> None:
        present = self._driver.nodes()
        norms = [n for n in present if n in self._added or nodes.op(n) in hidden_constants.NORMS]
        for node in filter(hidden_constants.layers_near(norms).__contains__, present):
            if patch := hidden_constants.store(node, self._facts):
                with suppress(Refusal):  # It is no site of its own, and may stay as it is.
                    self._driver.apply(patch)

    def _sweep(self) -> bool:
        candidates = [node for node in self._driver.nodes() if affines.is_candidate(node)]
        handled, folder = (
            set(self._barriers),
            Folder(self._facts, self._driver.target, self._barriers),
        )
        changed = False
        for node in track(candidates, "Folding", self._driver.progress):
            if node.graph is None or node in handled:
                continue
            try:
                if link := affines.link(node, self._facts):
                    chain = affines.chain_from(link, self._facts, self._barriers)
                    handled.update(item.node for item in chain.links)
                    changed |= self._fold(chain, folder.fold(chain))
            except Refusal as refusal:
                for site in self._sites.get(node, ()):
                    leave(site, eval_mode.explained(node, refusal, self._facts))
        return changed

    def _fold(self, chain: Chain, fold: Fold) -> bool:
        driver, own = self._driver, [link.node for link in chain.links]
        if not any(node in self._sites for node in own) and (fold.patch or chain.is_like_a_norm):
            self._sites[own[-1]] = [driver.site("Scale/shift", chain.output, shared=False)]
        sites = [site for node in own for site in self._sites.get(node, ())]
        removed_before = len(driver.workspace.editor.removed)
        try:
            driver.require_rule(catalog.FOLD)
            if fold.patch is None:
                assert fold.remainder is not None
                raise fold.remainder
            added = driver.apply(fold.patch)
        except Refusal as refusal:
            for site in sites:
                leave(site, refusal)
            if fold.patch is not None:  # Trying it again would fail again.
                self._barriers.update(own)
            return False
        self._added.update(added)
        removed = driver.workspace.editor.removed[removed_before:]
        gone = [site for node in removed for site in self._sites.pop(node, ())]
        absorbers = dict.fromkeys(n.op_type for n in added if n.op_type in _ABSORBERS)
        rest = [node for node in added if affines.quiet_link(node, self._facts)]
        for site in gone:
            if fold.remainder is None:
                settle(site, "folded", ", ".join(absorbers))
            else:
                settle(site, "respelled", " + ".join(n.op_type for n in rest), fold.remainder)
        if fold.remainder is not None and rest:
            self._sites[rest[-1]] = gone
        return True
