// The status bar, the notification, and the state of the toolbar's buttons.

import { createListItem, formatCount, formatNumber, getElement, setChildText, setText } from "./dom.js";
import { getReclassifiableFiles } from "./queue.js";
import { getVisibleRequests } from "./selection.js";
import { countFiles, getOrphanedRequests, getRequestsByStage, isOutOfDistribution, state } from "./state.js";

const MAX_SUMMARY_PATHS = 3;
let renderedFailureKey = "";

export function renderStatus() {
  const { requests, skippedCount, retryMessage } = state;
  const [waiting, done, failed, cancelled] = ["waiting", "done", "failed", "cancelled"].map((stage) => getRequestsByStage(stage));
  const isBusy = waiting.length > 0;
  const isIncomplete = failed.length || cancelled.length || !done.length;
  const fileCount = countFiles(requests);
  const finishedCount = fileCount - countFiles(waiting);
  const formatFileCount = (subset, suffix) => (subset.length ? `${formatNumber(countFiles(subset))} ${suffix}` : []);

  getElement("status").hidden = !(requests.length || retryMessage);
  getElement("status").dataset.state = isBusy || retryMessage ? "busy" : isIncomplete ? "mixed" : "done";
  const busyText = state.keyPrompt ? "Waiting for the key" : "Classifying…";
  const idleText = cancelled.length ? "Stopped" : "Done";
  setText(getElement("state"), isBusy ? busyText : requests.length ? idleText : "");
  const counts = [
    isBusy ? `${formatNumber(finishedCount)} of ${formatNumber(fileCount)}` : formatFileCount(done, "classified"),
    formatFileCount(done.filter(isOutOfDistribution), "out of distribution"),
    formatFileCount(failed, "failed"),
    formatFileCount(cancelled, "cancelled"),
    skippedCount ? `${formatCount(skippedCount, "other file")} skipped` : [],
  ];
  setText(getElement("counts"), counts.flat().join(" · "));
  Object.assign(getElement("status").querySelector("progress"), { hidden: !isBusy, max: fileCount || 1, value: finishedCount });
  setText(getElement("retry-message"), retryMessage);
  renderNotification();
  renderFailures(failed);

  getElement("toolbar").hidden = !requests.length;
  getElement("sort").hidden = fileCount < 2;
  getElement("filter").hidden = fileCount < 2;
  getElement("cancel").hidden = !isBusy;
  getElement("retry").hidden = failed.length + cancelled.length === getOrphanedRequests().length;
  setText(getElement("retry"), cancelled.length ? "Resume" : "Retry failed");
  getElement("download").disabled = waiting.length === requests.length;
  const reclassifiableCount = getReclassifiableFiles(getVisibleRequests()).length;
  getElement("reclassify").hidden = !reclassifiableCount;
  setText(getElement("reclassify"), `Classify ${formatCount(reclassifiableCount, "image")} with ${state.selectedModelName}`);
}

function renderNotification() {
  const orphanedRequests = getOrphanedRequests();
  const switchPrompt = orphanedRequests.length
    ? `${orphanedRequests[0].error} Choose the model for the ${formatCount(orphanedRequests.length, "image")} left.`
    : "";
  getElement("notification").hidden = !(switchPrompt || state.notice);
  setText(getElement("notice"), switchPrompt || state.notice);
  getElement("switch").hidden = !switchPrompt;
  getElement("dismiss").hidden = Boolean(switchPrompt);
  setText(getElement("switch"), `Continue with ${state.selectedModelName}`);
}

function renderFailures(failedRequests) {
  const container = getElement("failures");
  const lines = failedRequests.map(({ path, error }) => `${path}: ${error}`);
  const failureKey = lines.join();
  container.hidden = !failedRequests.length;
  if (failureKey === renderedFailureKey) return;
  renderedFailureKey = failureKey;
  const paths = failedRequests.slice(0, MAX_SUMMARY_PATHS).map(({ path }) => path).join(", ");
  const omittedCount = failedRequests.length - MAX_SUMMARY_PATHS;
  setChildText(container, "summary", `Failed: ${paths}${omittedCount > 0 ? ` and ${formatNumber(omittedCount)} more` : ""}`);
  container.querySelector("ul").replaceChildren(...lines.map(createListItem));
}
