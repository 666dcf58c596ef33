"""Replaces chains of standard nodes with users' ops, where that is proven."""

from boxforge.graph_rewrite.user_rules.applying import (
    RuleReport,
    apply_rules,
    checked_rules,
    has_a_chain,
)

__all__ = ["RuleReport", "apply_rules", "checked_rules", "has_a_chain"]
