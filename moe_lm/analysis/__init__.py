"""What the experts are used for: routes are collected, reduced to figures, and drawn as a page."""

from moe_lm.analysis.report import ReportOptions, RoutingReport, report_routing
from moe_lm.analysis.routes import Domain

__all__ = ["Domain", "ReportOptions", "RoutingReport", "report_routing"]
