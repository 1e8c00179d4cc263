// Sends REST requests with XMLHttpRequest, because fetch() does not report upload progress.

const IDLE_TIMEOUT_MS = 60_000;
const SESSION_ENDED_MESSAGE =
  "Your session has ended. Log in, in another tab, and then send this form again.";

class RequestError extends Error {
  // `status` is 0 if there was no response.
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function sendRequest(
  method,
  url,
  { json, body, headers = {}, onProgress, idleTimeoutMs = IDLE_TIMEOUT_MS } = {},
) {
  const xhr = new XMLHttpRequest();
  let watchdog;
  // Without an idle timeout, a dropped connection would hang for many minutes.
  const resetWatchdog = () => {
    clearTimeout(watchdog);
    if (idleTimeoutMs) watchdog = setTimeout(() => xhr.abort(), idleTimeoutMs);
  };
  xhr.open(method, url);
  xhr.responseType = "json";
  if (json) xhr.setRequestHeader("Content-Type", "application/json");
  Object.entries(headers).forEach(([name, value]) => xhr.setRequestHeader(name, value));
  xhr.upload.onprogress = (event) => {
    resetWatchdog();
    onProgress?.(event);
  };
  return new Promise((resolve, reject) => {
    xhr.onloadend = () => {
      clearTimeout(watchdog);
      const { status, response } = xhr;
      if (status >= 200 && status < 300) return resolve(response);
      if (status === 401) return reject(new RequestError(status, SESSION_ENDED_MESSAGE));
      const defaultMessage = status
        ? `The server returned HTTP status ${status}.`
        : "The upload was interrupted. Check the connection, and select any changed file again.";
      reject(new RequestError(status, response?.detail ?? defaultMessage));
    };
    resetWatchdog();
    xhr.send(json ? JSON.stringify(json) : body);
  });
}
