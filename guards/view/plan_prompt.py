"""Adding the plan instruction and the `then` argument to a request."""

from guards.history.tools import PLAN_ARGUMENT
from guards.view.transform import View, ViewContext


def add_plan_prompt(view: View, context: ViewContext) -> View:
    prompt = context.prompt
    if prompt is None:
        return view
    argument = {PLAN_ARGUMENT: prompt.plan_schema}
    added_arguments = {name: argument for name, tool in context.tools.items() if prompt.is_extended(tool)}
    return View(view.history, prompt.instruction, added_arguments)
