"""Clean-up of the learned layers. Each change is run against what it replaces before it is made."""

from boxforge.graph_rewrite.backbone.branches import fold_branches
from boxforge.graph_rewrite.backbone.pools import cascade_pools

__all__ = ["cascade_pools", "fold_branches"]
