// The recording editor. The server owns the exclusions: the page sends single changes, and shows what was saved.

import { Timeline, clamp, formatTime, getColor } from "./editor_timeline.js";

const POLL_INTERVAL_MS = 1000;
const LARGE_STEP_ROWS = 10;
const CAMERA_WIDTH_PX = 960;
const DISCONNECTED_MESSAGE = "The editor has stopped, so no change can be saved. Run it again, and open the URL that it prints.";

const getElement = (id) => document.getElementById(id);
const formatSigned = (value) => (value == null ? "-" : `${value <= -0.005 ? "-" : "+"}${Math.abs(value).toFixed(2)}`);
const formatCount = (count, noun) => `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;

const state = {
  row: 0,
  inRow: null,
  outRow: null,
  playback: null, // while playing: { startMs, startTimeS, rate }
  predicted: [],
  findings: [],
  exclusions: [],
  excludedRuns: [],
  isExcluded: new Uint8Array(),
  largestErrorRows: [],
  undoStack: [], // of [method, path]
  errors: { poll: null, change: null },
};
let recording;
let timeline;

async function sendRequest(method, path, body) {
  const options = { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${document.body.dataset.runId}/${path}`, options).catch(() => null);
  if (!response || response.status === 404) throw new Error(DISCONNECTED_MESSAGE);
  if (response.status === 409) throw new Error((await response.json()).error);
  if (!response.ok) throw new Error(`The request failed with status ${response.status}.`);
  return response.json();
}

// Rendering

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children); // strings become text nodes
  return element;
}

const renderedContent = new Map();

/** Replaces the children of an element only if `content` has changed, so that polling keeps the focus and the scroll. */
function renderChildren(id, content, createChildren) {
  const key = JSON.stringify(content);
  if (renderedContent.get(id) === key) return;
  renderedContent.set(id, key);
  getElement(id).replaceChildren(...createChildren(content));
}

function renderParagraphs(id, texts) {
  renderChildren(id, [...new Set(texts.filter(Boolean))], (unique) => unique.map((text) => createElement("p", {}, text)));
}

/** Each item has `text`, a `row` to jump to, and optionally an `action` label with `onAction` and `isDisabled`. */
function renderList(id, items, emptyText) {
  const createItem = ({ text, row, action, onAction, isDisabled }) => {
    const jumpButton = createElement("button", { className: "jump", disabled: row == null, onclick: () => seekTo(row) }, text);
    const item = createElement("li", {}, jumpButton);
    if (action) item.append(createElement("button", { onclick: onAction, disabled: isDisabled }, action));
    return item;
  };
  renderChildren(id, [items, emptyText], () => (items.length ? items.map(createItem) : [createElement("li", {}, emptyText)]));
}

function setError(source, message) {
  state.errors[source] = message;
  renderParagraphs("errors", Object.values(state.errors));
}

function formatRange(firstRow, lastRow) {
  const noun = recording.row_noun[0].toUpperCase() + recording.row_noun.slice(1);
  const { lines } = recording;
  return firstRow === lastRow ? `${noun} ${lines[firstRow]}` : `${noun}s ${lines[firstRow]} to ${lines[lastRow]}`;
}

const countRows = (runs) => runs.reduce((count, [firstRow, lastRow]) => count + lastRow - firstRow + 1, 0);

function renderLists() {
  const exclusionItems = state.exclusions.map(({ id, reason, runs }) => {
    const rangeText = runs.length ? formatRange(runs[0][0], runs.at(-1)[1]) : "Not in the log";
    const text = `${rangeText} (${formatCount(countRows(runs), "frame")})${reason && `: ${reason}`}`;
    const onAction = () => changeExclusions("DELETE", `exclusions/${id}`);
    return { id, text, row: runs[0]?.[0], action: "Restore", onAction };
  });
  renderList("exclusions", exclusionItems.toSorted((a, b) => (a.row ?? -1) - (b.row ?? -1)), "Nothing is excluded.");

  const findingItems = state.findings.map(({ text, runs }, finding) => {
    const isDisabled = runs.every(([firstRow, lastRow]) => !state.isExcluded.subarray(firstRow, lastRow + 1).includes(0));
    const onAction = () => changeExclusions("POST", "exclusions", { finding });
    return { text, row: runs[0][0], action: isDisabled ? "Excluded" : "Exclude", onAction, isDisabled };
  });
  const auditTexts = { running: "Checking the log against the images.", done: "No findings.", failed: "Not available." };
  renderList("findings", findingItems, auditTexts[state.tasks?.audit.state ?? "running"]);

  if (!getElement("largest-errors")) return;
  const errorItems = state.largestErrorRows.map((row) => {
    const values = `logged ${formatSigned(recording.steering[row])}, predicted ${formatSigned(state.predicted[row])}`;
    return { text: `${formatRange(row, row)}: ${values}`, row };
  });
  renderList("largest-errors", errorItems, (state.tasks?.predictions.state ?? "running") === "running" ? "Predicting." : "None.");
}

/** With one end marked, the other is the current row. */
function getSelection() {
  if (state.inRow === null && state.outRow === null) return null;
  return [state.inRow ?? state.row, state.outRow ?? state.row].toSorted((a, b) => a - b);
}

let isRenderRequested = false;

function requestRender() {
  if (!isRenderRequested) requestAnimationFrame(renderPosition);
  isRenderRequested = true;
}

function renderPosition() {
  isRenderRequested = false;
  const { row } = state;
  const selection = getSelection();
  timeline.draw({ ...state, selection, findingRuns: state.findings.flatMap((finding) => finding.runs) });
  getElement("steering").textContent = formatSigned(recording.steering[row]);
  getElement("throttle").textContent = formatSigned(recording.throttle[row]);
  if (getElement("predicted")) getElement("predicted").textContent = formatSigned(state.predicted[row]);
  getElement("time").textContent = formatTime(recording.time_s[row]);
  if (document.activeElement !== getElement("line")) getElement("line").value = recording.lines[row];
  getElement("excluded-badge").hidden = !state.isExcluded[row];
  getElement("exclude").textContent = selection ? `Exclude ${formatCount(countRows([selection]), "frame")}` : "Exclude this frame";
  getElement("play").textContent = state.playback ? "Pause" : "Play";
  getElement("undo").disabled = !state.undoStack.length;
}

let shownRow = null;
let isLoadingFrame = false;

/** One request is in flight at a time, so fast scrubbing skips frames rather than queueing them. */
async function loadFrame() {
  if (isLoadingFrame) return;
  isLoadingFrame = true;
  try {
    while (shownRow !== state.row) {
      shownRow = state.row;
      await drawFrame(await sendRequest("GET", `frames/${shownRow}`));
    }
  } catch (error) {
    shownRow = null;
    setError("poll", error.message);
  } finally {
    isLoadingFrame = false;
  }
}

async function drawFrame(frame) {
  const bytes = frame.jpeg && Uint8Array.from(atob(frame.jpeg), (character) => character.charCodeAt(0));
  const bitmap = bytes && (await createImageBitmap(new Blob([bytes])));
  const { width, height } = getElement("camera");
  const context = getElement("camera").getContext("2d");
  context.clearRect(0, 0, width, height);
  if (bitmap) {
    context.drawImage(bitmap, 0, 0, width, height);
    bitmap.close();
    context.lineCap = "round";
    for (const name of ["logged", "predicted"]) {
      context.beginPath();
      for (const [x, y] of frame[`${name}_path`] ?? []) context.lineTo(x * width, y * height);
      for (const [color, lineWidth] of [["#0008", 9], [getColor(name), 5]]) {
        Object.assign(context, { strokeStyle: color, lineWidth }).stroke();
      }
    }
  }
  Object.assign(getElement("image-error"), { hidden: !frame.error, textContent: frame.error });
  getElement("image-name").textContent = frame.name || "-";
  if (frame.speed_mph !== null) getElement("speed-tile").hidden = false;
  getElement("speed").textContent = frame.speed_mph === null ? "-" : `${frame.speed_mph.toFixed(1)} mph`;
}

// Navigation

function showRow(row) {
  state.row = clamp(row, 0, recording.lines.length - 1);
  timeline.scrollIntoView(state.row);
  requestRender();
  loadFrame();
}

function seekTo(row) {
  state.playback = null;
  showRow(row);
}

function startPlayback() {
  const playback = { startMs: performance.now(), startTimeS: recording.time_s[state.row], rate: Number(getElement("rate").value) };
  state.playback = playback;
  const advance = () => {
    if (state.playback !== playback) return;
    const timeS = playback.startTimeS + (playback.rate * (performance.now() - playback.startMs)) / 1000;
    let { row } = state;
    while (recording.time_s[row + 1] <= timeS) row++;
    if (row === recording.lines.length - 1) return seekTo(row);
    if (row !== state.row) showRow(row);
    requestAnimationFrame(advance);
  };
  advance();
}

function togglePlayback() {
  if (state.playback) return seekTo(state.row);
  showRow(state.row === recording.lines.length - 1 ? 0 : state.row);
  startPlayback();
}

function seekToLine(line) {
  const distances = recording.lines.map((other) => Math.abs(other - line)); // the line may have been skipped
  seekTo(distances.indexOf(distances.reduce((a, b) => Math.min(a, b))));
}

function seekToNextFinding() {
  const rows = state.findings.map((finding) => finding.runs[0][0]);
  if (rows.length) seekTo(rows.find((row) => row > state.row) ?? rows[0]);
}

function seekToNextError() {
  const rows = state.largestErrorRows;
  if (rows.length) seekTo(rows[(rows.indexOf(state.row) + 1) % rows.length]);
}

// Editing

function setSelection(inRow, outRow) {
  Object.assign(state, { inRow, outRow });
  requestRender();
}

let requestQueue = Promise.resolve();

/** Runs the requests for exclusions in order, so that an old response cannot replace a newer one. */
function enqueueRequest(request) {
  requestQueue = requestQueue.then(request, request);
  return requestQueue;
}

async function applyChange(method, path, body) {
  try {
    const response = await sendRequest(method, path, body);
    setError("change", null);
    showExclusions(response);
    return response;
  } catch (error) {
    setError("change", `Not saved: ${error.message}`);
    return null;
  }
}

function changeExclusions(method, path, body) {
  return enqueueRequest(async () => {
    const response = await applyChange(method, path, body);
    if (response?.changed_id) state.undoStack.push([method === "DELETE" ? "PUT" : "DELETE", `exclusions/${response.changed_id}`]);
    return response;
  });
}

function undoChange() {
  enqueueRequest(async () => {
    if (state.undoStack.length && (await applyChange(...state.undoStack.at(-1)))) state.undoStack.pop();
  });
}

async function excludeSelection() {
  const { inRow, outRow } = state;
  const [firstRow, lastRow] = getSelection() ?? [state.row, state.row];
  const reason = getElement("reason").value.trim();
  setSelection(null, null); // before the response, because the user may already be marking the next range
  getElement("reason").value = "";
  const response = await changeExclusions("POST", "exclusions", { first_row: firstRow, last_row: lastRow, reason });
  if (response || getSelection()) return;
  setSelection(inRow, outRow);
  getElement("reason").value ||= reason;
}

// Polling

function showExclusions({ exclusions, warnings }) {
  renderParagraphs("warnings", warnings);
  requestRender();
  if (state.isExcluded.length && JSON.stringify(exclusions) === JSON.stringify(state.exclusions)) return;
  state.exclusions = exclusions;
  state.excludedRuns = exclusions.flatMap((exclusion) => exclusion.runs);
  state.isExcluded = new Uint8Array(recording.lines.length);
  for (const [firstRow, lastRow] of state.excludedRuns) state.isExcluded.fill(1, firstRow, lastRow + 1);
  const excludedCount = state.isExcluded.reduce((count, value) => count + value, 0);
  getElement("exclusion-total").textContent = `${excludedCount.toLocaleString("en-US")} of ${formatCount(recording.lines.length, "frame")}`;
  renderLists();
  updateLargestErrors();
}

async function updateLargestErrors() {
  if (!state.predicted.length) return;
  state.largestErrorRows = await sendRequest("GET", "largest-errors").catch(() => []); // polling reports the error
  renderLists();
}

const listRunningTasks = () => Object.keys(state.tasks).filter((name) => state.tasks[name].state === "running");

async function updateAnalysis() {
  const analysis = await sendRequest("GET", `analysis/${state.predicted.length}`);
  state.tasks = analysis.tasks;
  state.findings = analysis.findings;
  state.predicted = state.predicted.concat(analysis.predicted);
  renderParagraphs("remarks", [
    ...analysis.remarks,
    analysis.no_path_reason && `No path is drawn, because ${analysis.no_path_reason}.`,
    recording.assumed_frame_rate_hz &&
      `Without usable timestamps, times and playback assume ${recording.assumed_frame_rate_hz} Hz.`,
  ]);
  for (const [name, task] of Object.entries(state.tasks)) setError(name, task.error);
  const percent = Math.floor((100 * state.predicted.length) / recording.lines.length);
  const labels = { calibration: "Calibrating", audit: "Auditing", predictions: `Predicting ${percent}%` };
  const runningTasks = listRunningTasks();
  const activeTasks = runningTasks.includes("calibration") ? ["calibration"] : runningTasks;
  state.statusText = activeTasks.map((name) => labels[name]).join(", ") || "Ready";
  renderLists();
  if (analysis.predicted.length) await updateLargestErrors();
  shownRow = null; // its paths may be known now
}

async function pollServer() {
  try {
    if (!state.tasks || listRunningTasks().length) await updateAnalysis();
    await enqueueRequest(async () => showExclusions(await sendRequest("GET", "exclusions")));
    setError("poll", null);
  } catch (error) {
    setError("poll", error.message);
  }
  getElement("status").textContent = state.errors.poll ? "Cannot save" : state.statusText;
  getElement("status").className = `badge ${state.errors.poll ? "alarm" : "model"}`;
  loadFrame();
  setTimeout(pollServer, POLL_INTERVAL_MS);
}

// Input

const BUTTON_ACTIONS = {
  "step-back": (event) => seekTo(state.row - (event.shiftKey ? LARGE_STEP_ROWS : 1)),
  "step-forward": (event) => seekTo(state.row + (event.shiftKey ? LARGE_STEP_ROWS : 1)),
  play: togglePlayback,
  "zoom-in": () => timeline.zoom(0.5, state.row),
  "zoom-out": () => timeline.zoom(2, state.row),
  "mark-in": () => setSelection(state.row, state.outRow >= state.row ? state.outRow : null),
  "mark-out": () => setSelection(state.inRow <= state.row ? state.inRow : null, state.row),
  exclude: excludeSelection,
  undo: undoChange,
};
const KEY_ACTIONS = {
  arrowleft: BUTTON_ACTIONS["step-back"],
  arrowright: BUTTON_ACTIONS["step-forward"],
  " ": togglePlayback,
  "+": BUTTON_ACTIONS["zoom-in"],
  "=": BUTTON_ACTIONS["zoom-in"],
  "-": BUTTON_ACTIONS["zoom-out"],
  i: BUTTON_ACTIONS["mark-in"],
  o: BUTTON_ACTIONS["mark-out"],
  x: excludeSelection,
  u: undoChange,
  n: seekToNextFinding,
  e: seekToNextError,
  home: () => seekTo(0),
  end: () => seekTo(Infinity),
  escape: () => setSelection(null, null),
};

function handleKey(event) {
  const key = event.key.toLowerCase();
  if (event.target.matches("input, select")) {
    if (key === "enter" && event.target.id === "reason" && !event.isComposing) excludeSelection();
    if ((key === "enter" && event.target.matches("input")) || key === "escape") event.target.blur();
    return;
  }
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const action = hasModifier ? key === "z" && !event.shiftKey && undoChange : KEY_ACTIONS[key];
  if (!action || (key === " " && event.target.matches("button"))) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action(event);
}

async function initializePage() {
  recording = await sendRequest("GET", "recording");
  const [frameHeight, frameWidth] = recording.frame_shape;
  Object.assign(getElement("camera"), { width: CAMERA_WIDTH_PX, height: Math.ceil((CAMERA_WIDTH_PX * frameHeight) / frameWidth) });
  const callbacks = { onSeek: seekTo, onSelect: (...rows) => setSelection(...rows.toSorted((a, b) => a - b)), onZoom: requestRender };
  timeline = new Timeline(getElement("timeline"), getElement("overview"), recording, callbacks);
  for (const [id, action] of Object.entries(BUTTON_ACTIONS)) getElement(id).addEventListener("click", action);
  getElement("line").addEventListener("change", ({ target }) => target.value && seekToLine(target.valueAsNumber));
  getElement("rate").addEventListener("change", () => state.playback && startPlayback());
  // After a mouse click, Space should play rather than press the button again.
  addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
  addEventListener("keydown", handleKey);
  addEventListener("resize", requestRender);
  seekTo(0);
  pollServer();
}

initializePage().catch((error) => setError("poll", error.message));
