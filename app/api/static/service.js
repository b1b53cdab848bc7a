// The HTTP client: API key, timeouts, retries with exponential backoff and jitter, and user-facing error messages.

import { updateState } from "./state.js";

const BASE_TIMEOUT_MS = 30_000;
const MIN_UPLOAD_BYTES_PER_MS = 50;
const BASE_BACKOFF_MS = 250;
const MAX_BACKOFF_MS = 4_000;
// Long enough for a server restart that loads a large model.
const RETRY_TIMEOUT_MS = 180_000;
// One image can cause these errors, so they have an attempt limit and do not count as an outage.
const MAX_ATTEMPTS_BY_CODE = { timeout: 3, model_failed: 3, out_of_memory: 3, upload_stalled: 3, non_finite_output: 1 };
const TRANSIENT_STATUSES = [408, 429, 502, 503, 504];
const MESSAGES_BY_STATUS = {
  413: "The file is too large for a proxy in front of the service.",
  429: "The service is busy.",
  502: "The service is not responding to its proxy.",
  503: "The service is not ready.",
  504: "The proxy timed out waiting for the service.",
};

const apiKeyEvents = new EventTarget();
let apiKey = "";
// Shared by all requests, so that an outage costs one RETRY_TIMEOUT_MS in total and not one per queued image.
let outageStartTime = Infinity;

export function setApiKey(value) {
  apiKey = value;
  updateState({ keyPrompt: "" });
  apiKeyEvents.dispatchEvent(new Event("change"));
}

export function resetOutageTimer() {
  outageStartTime = Infinity;
}

// Makes one attempt. On failure, resolves to null and displays nothing.
export const fetchOnce = (path) => sendRequest(path, undefined, new AbortController().signal).catch(() => null);

export async function fetchWithRetry(path, { body, signal = new AbortController().signal } = {}) {
  let firstFailureTime = Infinity;
  for (let attempt = 1; ; attempt++) {
    const sentKey = apiKey;
    try {
      const content = await sendRequest(path, body, signal);
      resetOutageTimer();
      updateState({ retryMessage: "" });
      return content;
    } catch (error) {
      signal.throwIfAborted();
      if (error.code === "unauthorized") {
        if (sentKey === apiKey) await promptForApiKey(signal);
        continue;
      }
      if (!error.isTransient || attempt >= MAX_ATTEMPTS_BY_CODE[error.code]) throw error;
      firstFailureTime = Math.min(firstFailureTime, outageStartTime, Date.now());
      if (!(error.code in MAX_ATTEMPTS_BY_CODE)) outageStartTime = Math.min(outageStartTime, Date.now());
      if (Date.now() - firstFailureTime > RETRY_TIMEOUT_MS) throw error;
      updateState({ retryMessage: `${error.message} Retrying…` });
      const backoffMs = Math.min(BASE_BACKOFF_MS * 2 ** attempt, MAX_BACKOFF_MS);
      const delayMs = Math.max(error.retryAfterMs || 0, backoffMs) * (1 + Math.random() / 4);
      await waitForCallback(signal, (callback) => setTimeout(callback, delayMs));
    }
  }
}

function promptForApiKey(signal) {
  const keyPrompt = apiKey ? "That is not this service's API key. Try again:" : "This service needs its API key:";
  updateState({ retryMessage: "", keyPrompt });
  return waitForCallback(signal, (callback) => apiKeyEvents.addEventListener("change", callback, { once: true }));
}

// Resolves when the callback passed to `registerCallback` is called, and rejects if `signal` aborts first.
function waitForCallback(signal, registerCallback) {
  return new Promise((resolve, reject) => {
    signal.addEventListener("abort", () => reject(signal.reason), { once: true });
    registerCallback(resolve);
  });
}

async function sendRequest(path, body, signal) {
  // A header value is a byte string, so a non-ASCII key is encoded as UTF-8.
  const headers = apiKey ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}` } : {};
  const timeoutMs = BASE_TIMEOUT_MS + (body?.byteLength ?? 0) / MIN_UPLOAD_BYTES_PER_MS;
  const timeoutController = new AbortController();
  const timer = setTimeout(() => timeoutController.abort(), timeoutMs);
  const options = { method: body ? "POST" : "GET", body, headers, signal: AbortSignal.any([signal, timeoutController.signal]) };
  let response;
  let text;
  try {
    response = await fetch(path, options);
    text = await response.text();
  } catch {
    if (timeoutController.signal.aborted) {
      throw createError(`The request timed out after ${Math.round(timeoutMs / 1000)} s.`, { code: "timeout", isTransient: true });
    }
    throw createError("The service cannot be reached.", { isTransient: true });
  } finally {
    clearTimeout(timer);
  }
  return parseResponse(response, text);
}

async function parseResponse({ ok, status, headers }, text) {
  const content = await new Response(text).json().catch(() => null);
  if (ok && content) return content;
  const shouldShowDetail = typeof content?.detail === "string" && status !== 429;
  const fallbackMessage = `The response (status ${status}) is not from the service. Check the proxy, or sign in again.`;
  const retryAfter = headers.get("Retry-After") ?? "";
  throw createError(shouldShowDetail ? content.detail : (MESSAGES_BY_STATUS[status] ?? fallbackMessage), {
    code: content?.code,
    isTransient: TRANSIENT_STATUSES.includes(status),
    retryAfterMs: /^\d+$/.test(retryAfter) ? 1000 * retryAfter : Date.parse(retryAfter) - Date.now(),
  });
}

const createError = (message, fields) => Object.assign(new Error(message), fields);
