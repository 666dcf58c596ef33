"""Gives every node and constant of a selection a role, or refuses the selection.

Probes cannot vouch for what they never reach. So this follows what each value is, from the table to
the outputs, and allows only the operations that treat all anchors, classes and ranks alike. What is
left to tell them apart is a few thresholds and limits, which are listed for the proof to cross.
"""

from boxforge.graph_rewrite.detector.nms.accounting.findings import Findings
from boxforge.graph_rewrite.detector.nms.accounting.walk import account, check_known

__all__ = ["Findings", "account", "check_known"]
