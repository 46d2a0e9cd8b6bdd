"""The plan for a model once an audit has found that one step changes its answers."""

from dataclasses import replace

from npu_serving.deployment.audit.blaming import Step
from npu_serving.deployment.guard import stricter
from npu_serving.deployment.plan import ModelPlan
from npu_serving.deployment.routes import Route


def without(step: Step, plan: ModelPlan, routes: list[Route]) -> tuple[ModelPlan, list[Route]]:
    """No routes are left if the model's devices cannot do without that step."""
    if step == "padding":
        options = replace(plan.spec.options, pads=False)
        return replace(plan, spec=replace(plan.spec, options=options)), routes
    if step == "conversion":
        return plan, [route for route in routes if route.backend == "paddle"]
    exact = stricter(plan)
    return (exact, routes) if exact else (plan, [route for route in routes if route.kind == "cpu"])
