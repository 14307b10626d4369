// The selected plan: its status, its graph, and the details of the selected step.

import { getExactJson } from "./api.js";
import { h } from "./dom.js";
import { formatCount, shortenId } from "./format.js";
import { renderGraph } from "./graph.js";
import { renderCallDetails, renderStepDetails } from "./inspector.js";
import { renderCard, renderNotice, renderTime } from "./widgets.js";
import { describeDoubt, renderOutcome } from "./labels.js";
import { Zoom } from "./zoom.js";

export class PlanPane {
  #zoom = new Zoom();
  #evidence = new Map();

  constructor(select) {
    this.select = select;
  }

  async render(digest, selected) {
    if (!digest) return renderCard("Plan", h("p.muted", "The model has written no plan in this conversation."));
    const plan = await getExactJson(`plans/${encodeURIComponent(digest)}`);
    const result = plan.steps.find((step) => step.after === 0 && step.receipt)?.receipt;
    const root = { step: 0, tool: plan.tool, summary: plan.summary, result };
    const step = plan.steps.find((candidate) => candidate.step === selected);
    const loadEvidence = (receipt) => this.#loadEvidence(receipt);
    const details = await (step ? renderStepDetails(step, loadEvidence) : renderCallDetails(plan, result, loadEvidence));
    const tree = renderGraph(root, plan.steps, step?.step ?? 0, (number) => this.select(digest, number));
    return renderCard(
      null,
      h("div.row.spread", renderTitle(plan), this.#zoom.renderControls(tree)),
      renderStatus(plan),
      !plan.has_content && renderNotice("plain", "This plan's content was pruned or erased. Its records remain."),
      h("div.plan", tree, h("section.inspector", { "aria-label": "Details" }, details)),
    );
  }

  /** Evidence can be large and is immutable, so it is cached across re-renders. */
  async #loadEvidence(receipt) {
    if (!receipt) return null;
    const evidence = this.#evidence.get(receipt.content) ?? (await getExactJson(`evidence/${receipt.content}`).catch((error) => ({ error })));
    if (!evidence.error) this.#evidence.set(receipt.content, evidence);
    return evidence;
  }
}

function renderTitle(plan) {
  const size = plan.rejection ? "" : `${formatCount(plan.steps.length, "step")} · `;
  return h("div.row", h("h2", "Plan ", h("span.mono", shortenId(plan.plan))), h("span.note", size, renderTime(plan.recorded_at)));
}

function renderStatus({ rejection, steps }) {
  if (rejection) return renderNotice("bad", `Rejected: ${rejection.detail ?? rejection.reason}. The call itself was still sent to the agent.`);
  const last = steps.findLast((step) => step.substitution);
  const next = steps.filter((step) => step.after === (last?.step ?? 0));
  const stopped = next.find((step) => step.state === "deferred");
  if (stopped) return renderNotice("warn", `Stopped before step ${stopped.step}. `, stopped.words, " ", describeDoubt(stopped.receipt));
  if (last?.state === "uncertified") return renderNotice("warn", `Step ${last.step} was not certified. `, last.words);
  if (last?.state === "certified" && !next.length) return renderNotice("accent", `Ended at step ${last.step}. Its outcome: `, renderOutcome(last.result));
  return steps.length > 0 && renderNotice("plain", `No record follows ${last ? `step ${last.step}` : "the model's call"} yet.`);
}
