"""The pass that folds BatchNorm and other constant scales and shifts."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from normfold.analysis import load_time_fusions
from normfold.analysis.affine import chains, fragile
from normfold.analysis.affine.batch_norm import is_batch_norm
from normfold.graph import nodes
from normfold.passes import cost
from normfold.passes.findings import leave
from normfold.passes.fold import absorb
from normfold.passes.fold.plan import Folder
from normfold.passes.half.flow import Flow
from normfold.passes.half.origins import Origins
from normfold.passes.jobs import Context, Job, Proposal
from normfold.records import Site
from normfold.remarks import Reason, Refusal
from normfold.targets.target import Fusion

_ABSORBERS = absorb.OF_OUTPUT.keys()
_AFFINE_OPS = ("Mul", "Add", "BatchNormalization")


class Folding:
    """What the sweeps over one model share."""

    def __init__(self, context: Context) -> None:
        facts = context.facts
        delicate = fragile.fragile_nodes(facts)
        # No affine crosses these.
        self.barriers = load_time_fusions.protected_nodes(facts) | delicate
        origins = Origins(Flow(facts)) if context.recipe.converts else None
        of_units = {*origins.scalers(), *origins.offsets()} if origins else set()
        self.barriers |= {node for node in of_units if chains.is_candidate(node)}
        if Fusion.TORCH_GROUP_NORM in context.target.fusions:
            for node in set(context.nodes()) - context.added["fuse"]:
                self.barriers.update(load_time_fusions.torch_group_norm(node, facts))
        self.sites: dict[ir.Node, list[Site]] = {}  # The sites that each node still stands for.
        for node in context.nodes():
            if is_batch_norm(node, facts) and not nodes.is_training(node):
                self.sites[node] = [site := context.findings.batch_norm(node)]
                if node in delicate:
                    because = "other rounding could tip exact values over a later step or division"
                    leave(site, Refusal(Reason.EXACT_VALUES, because))
                elif node in of_units:
                    because = "in a float16 layer, its shift would cost precision"
                    leave(site, Refusal(Reason.ILL_CONDITIONED, because))


def fold_affines(context: Context) -> Iterator[Job]:
    """One sweep. Each fold removes work, so repeating it comes to an end."""
    folding = context.shared(Folding)
    sweep = _Sweep(context, folding)
    for node in context.walk("Folding", chains.is_candidate):
        if node in sweep.handled:
            continue
        sites = list(folding.sites.get(node, ()))
        yield (job := Job(partial(sweep.plan, node, sites), sites))
        if job.refusal and job.refusal.reason in (Reason.CHECK_FAILED, Reason.CHECK_IMPOSSIBLE):
            folding.barriers.update(sweep.last_chain)  # Trying it again would fail again.
        rest = [added for added in job.added if chains.quiet_link(added, context.facts)]
        if rest and any(site.reason for site in sites):
            folding.sites[rest[-1]] = sites


class _Sweep:
    """Plans the folds of one walk over the graph, in which each chain is looked at once."""

    def __init__(self, context: Context, folding: Folding) -> None:
        self._context, self._folding = context, folding
        self._folder = Folder(context, folding.barriers)
        self.handled = set(folding.barriers)
        self.last_chain: list[ir.Node] = []

    def plan(self, node: ir.Node, sites: list[Site]) -> Proposal | None:
        """For the chain that starts at the node. Puts the sites that it concerns into `sites`."""
        facts, known = self._context.facts, self._folding.sites
        if (link := chains.link(node, facts)) is None:
            return None
        chain = chains.chain_from(link, facts, self._folding.barriers)
        own = self.last_chain = [item.node for item in chain.links]
        self.handled.update(own)
        fold = self._folder.fold(chain)
        is_held_back = fold.remainder and fold.remainder.reason is Reason.INT8_ACCURACY
        is_worth_a_line = fold.patch or chain.is_like_a_norm or is_held_back
        if not any(item in known for item in own) and is_worth_a_line:
            site = self._context.findings.site("Scale/shift", chain.output, shared=False)
            known[own[-1]] = [site]
        concerned = own if fold.patch is None else cost.removed_by(fold.patch, facts)
        self.handled.update(concerned)  # If the patch is refused, theirs would be the same.
        sites[:] = [site for item in concerned for site in known.get(item, ())]
        if fold.patch is None:
            assert fold.remainder is not None
            raise fold.remainder
        steps = fold.patch.steps()
        if fold.remainder is None:
            absorbers = dict.fromkeys(step.op_type for step in steps if step.op_type in _ABSORBERS)
            return Proposal([fold.patch], "folded", ", ".join(absorbers))
        rest = (step.op_type for step in steps if step.op_type in _AFFINE_OPS and not step.twin)
        return Proposal([fold.patch], "respelled", " + ".join(rest), fold.remainder)
