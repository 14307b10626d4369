// The details of one call of a plan: its arguments, guard, receipts and certificate.

import { h } from "./dom.js";
import { shortenId } from "./format.js";
import { renderBadge, renderCode, formatSentence } from "./widgets.js";
import { describeDoubt, describeGuard, renderOutcome, renderState } from "./labels.js";

const VERDICTS = { pass: ["accent", "passed"], fail: ["warn", "failed"], unknown: ["warn", "unknown"] };

const renderSection = (title, indicator, ...content) => h("div.part", h("div.row", h("h3", title), indicator), content);
const renderCollapsible = (title, ...content) => h("details", h("summary", title), h("div.part", content));
const renderRemark = (text) => text && h("p.muted", text);

export async function renderCallDetails(plan, result, loadEvidence) {
  return [
    renderSection(
      ["The model's call: ", plan.tool],
      null,
      plan.arguments != null && renderCode("Arguments", plan.arguments),
      plan.written != null && renderCode("The plan as the model wrote it", plan.written),
    ),
    result && renderSection("Result", renderOutcome(result), renderReceipt(result, await loadEvidence(result))),
  ];
}

export async function renderStepDetails(step, loadEvidence) {
  const [receiptEvidence, resultEvidence] = await Promise.all([step.receipt, step.result].map(loadEvidence));
  const predecessor = step.after ? `step ${step.after}` : "the model's call";
  return [
    renderSection([`Step ${step.step}: `, step.tool], [renderState(step.state), step.result && renderOutcome(step.result)], renderRemark(step.words), step.arguments != null && renderCode("Arguments", step.arguments)),
    renderSection(
      "Guard",
      step.verdict && renderBadge(...VERDICTS[step.verdict]),
      step.guard && renderRemark(`Condition on ${predecessor}: ${describeGuard(step.guard).slice(0, 500)}.`),
      step.guard && Object.keys(step.guard).length > 0 && renderCode("Guard", step.guard),
    ),
    step.receipt && renderSection(`Receipt of ${predecessor}`, renderOutcome(step.receipt), renderReceipt(step.receipt, receiptEvidence)),
    step.result && renderSection("Its own result", renderOutcome(step.result), renderReceipt(step.result, resultEvidence)),
    step.certificate ? renderCertificate(step.certificate) : step.substitution && renderCollapsible("The substitution's record", renderCode("Record", step.substitution)),
  ];
}

function renderReceipt({ evidence: _, ...signed }, evidence) {
  const { stdout, stderr, complete = true } = evidence.receipt ?? {};
  return [
    renderRemark(describeDoubt(signed)),
    evidence.error && renderRemark(formatSentence(evidence.error.message)),
    !complete && renderRemark("The harness truncated this output."),
    stdout ? renderCode("Output", stdout) : null,
    stderr ? renderCode("Standard error", stderr) : null,
    renderCollapsible("Signed receipt", renderCode("Receipt", signed), !evidence.error && renderCode("Evidence", evidence)),
  ];
}

function renderCertificate(record) {
  return renderSection(
    "Certificate",
    h("span.mono.muted", shortenId(record.id)),
    renderRemark("It says that the step's result was recorded. It does not say that the step succeeded."),
    renderCode("Certificate", record),
  );
}
