// The progress panel: label counts, embedding progress, the accuracy estimate and the convergence trend.

import { formatCount, formatNumber, getElement, setText } from "./dom.js";
import { state } from "./round.js";

const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;

export function renderProgress() {
  const { status, unsavedIds } = state;
  setText(getElement("background-error"), state.pollError || status?.error_message || "");
  if (!status) return;
  const { image_count: imageCount, pending_count: pendingCount } = status;
  const annotatedCount = status.labelled_count + status.skipped_count;
  setText(getElement("directory"), status.directory);
  setText(getElement("labelled"), describeLabelCounts(status));
  setText(getElement("saved"), unsavedIds.size ? "Saving…" : annotatedCount ? `Saved in ${status.table_path}.` : "");
  setText(getElement("restored"), status.restore_message);
  setText(getElement("estimate"), describeEstimate(status));
  setText(getElement("trend"), annotatedCount + status.unreadable_count < imageCount ? describeTrend(status) : "");
  setText(getElement("embedding"), describeEmbeddingProgress(status));
  const progressBar = getElement("progress").querySelector("progress");
  Object.assign(progressBar, { hidden: !pendingCount, max: imageCount, value: imageCount - pendingCount });
  setText(getElement("commands").querySelector("pre"), status.commands.join("\n"));
  const emptyMessage = state.images.length ? "" : describeEmptyPage(state);
  if (state.isFinished && !state.query && getElement("empty").textContent !== emptyMessage) getElement("commands").open = true;
  setText(getElement("empty"), emptyMessage);
}

function describeLabelCounts({ labelled_count: labelledCount, skipped_count: skippedCount, image_count: imageCount }) {
  const skippedText = skippedCount ? `, ${formatNumber(skippedCount)} skipped` : "";
  return `${formatNumber(labelledCount)} of ${formatCount(imageCount, "image")} labelled${skippedText}`;
}

function describeEmbeddingProgress({ is_loading: isLoading, pending_count: pendingCount, unreadable_count: unreadableCount }) {
  const sentences = [];
  if (isLoading) sentences.push("Loading the model…");
  else if (pendingCount) sentences.push(`${formatCount(pendingCount, "image")} left to embed.`);
  if (unreadableCount) sentences.push(`${formatCount(unreadableCount, "file")} could not be read; see the terminal for details.`);
  return sentences.join(" ");
}

function describeEmptyPage({ isFinished, query, status }) {
  if (query) return isFinished ? "There are no such images." : "";
  if (isFinished) return "Every image is labelled or skipped.";
  return status.error_message ? "" : "Finding the next images…";
}

function describeEstimate({ estimate }) {
  if (!estimate) return "The model's accuracy appears here once you have labelled a round.";
  const [lowerBound, upperBound] = estimate.confidence_interval.map(formatPercent);
  const sample = formatCount(estimate.image_count, "random validation image");
  return `Accuracy is ${formatPercent(estimate.accuracy)} on ${sample} (95% interval ${lowerBound} to ${upperBound}).`;
}

function describeTrend({ estimate, trend }) {
  if (!trend) return estimate ? "It is too early to stop." : "";
  const recommendation = trend.is_converged ? "More labels are unlikely to help much" : "More labels may still help";
  const addedLabels = `${formatNumber(trend.added_label_count)} more labels`;
  return `${recommendation}: at the last check, ${addedLabels} changed ${formatPercent(trend.changed_fraction)} of the predictions.`;
}
