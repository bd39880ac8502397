"use strict";
const VIEW_INTERVAL_MS = 125;
const CONTROL_INTERVAL_MS = 33;
const RETRY_INTERVAL_MS = 500;
const REQUEST_TIMEOUT_MS = 1400; // less than the server's timeout for a viewer
const MAX_TIMEOUT_COUNT = 2; // consecutive; a single view may be waiting for the first saliency mask
const FRAME_TIMEOUT_MS = 3000;
const RELEASE_DELAY_MS = 1000; // the override lasts this long after the last input
const MIN_COMMAND_MS = 250; // a brief key press must last for several steps of the simulator
const GAMEPAD_DEAD_ZONE = 0.08;
const STEERING_RATE_PER_S = 1.2; // while a key is pressed, in units of full lock
const CENTERING_RATE_PER_S = 3;
const CONTROL_KEYS = { ArrowLeft: "left", KeyA: "left", ArrowRight: "right", KeyD: "right", ArrowUp: "up", KeyW: "up", ArrowDown: "down", KeyS: "down" };
const COMMAND_KEYS = { KeyQ: "left", KeyE: "right", KeyR: "straight" };
const TURN_SIGNAL_KEYS = { KeyZ: -1, KeyC: 1 };
// By index in the standard gamepad mapping
const COMMAND_BUTTONS = { 14: "left", 15: "right", 12: "straight" };
const TURN_SIGNAL_BUTTONS = { 4: -1, 5: 1 };
const BRAKE_BUTTON = 6;
const THROTTLE_BUTTON = 7;
const THROTTLE_SOURCES = { cruise: "Cruise control", keep: "Keeping the speed", hold: "Holding the brake" };

const getElement = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const clamp = (value) => Math.max(-1, Math.min(1, value));
const isTeleoperation = document.body.dataset.teleoperation === "1"; // there is no model
const hasRoute = document.body.dataset.route === "1";
const runId = document.body.dataset.runId;
const viewerId = crypto.getRandomValues(new Uint32Array(2)).join("-"); // randomUUID needs HTTPS beyond loopback
const query = `run=${runId}&viewer=${viewerId}`;
const pressedKeys = new Set(); // of event.code
let isLive = true; // the server is responding, and the drive has not ended
let isRecording = false;
let isOverriding = false;
let lastInputMs = -Infinity;
let lastTargetChangeMs = -Infinity;
let pendingTargetMph = null; // the control loop sends it, because concurrent requests may arrive out of order
let lastCommand = { name: "follow", timeMs: -Infinity };
let isKeyboardEditing = false; // a key, and not a pointer, last operated the focused control

// Under the page's no-referrer policy a browser may send "Origin: null", which the server rejects.
const sendControls = (message, options = { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }) =>
  fetch(`controls?${query}`, { method: "POST", referrerPolicy: "strict-origin", headers: { "Content-Type": "application/json" }, body: JSON.stringify(message), ...options }).catch(() => {});

// Keyboard and gamepad input

function isKeyOfFocusedControl({ target, code }) {
  if (target.type === "range") return /^(Arrow|Page|Home|End)/.test(code);
  return ["button", "checkbox"].includes(target.type) && ["Space", "Enter"].includes(code);
}

function releaseKeys() {
  pressedKeys.clear();
  isRecording = false;
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  isKeyboardEditing = isKeyOfFocusedControl(event);
  if (isKeyboardEditing) return;
  if (event.code === "Escape") return document.activeElement.blur();
  if (!isLive) return;
  if (event.code === "Space") {
    if (!event.repeat && isTeleoperation) isRecording = !isRecording;
    else if (!event.repeat) getElement("hold-control").click();
  } else if (event.code in CONTROL_KEYS) {
    pressedKeys.add(event.code);
    lastInputMs = performance.now();
    isRecording = true;
  } else if (event.code in COMMAND_KEYS) {
    pressedKeys.add(event.code);
    if (!event.repeat) lastCommand = { name: COMMAND_KEYS[event.code], timeMs: performance.now() };
  } else if (event.code in TURN_SIGNAL_KEYS) {
    if (!event.repeat) sendControls({ indicator: TURN_SIGNAL_KEYS[event.code] });
  } else return;
  event.preventDefault();
  document.activeElement.blur(); // or else the next Space would press Finish
});
addEventListener("keyup", (event) => pressedKeys.delete(event.code));
addEventListener("blur", releaseKeys);
addEventListener("pagehide", () => sendControls({ steering: null, command: "follow" }, { keepalive: true }));

// A control that was operated with a pointer gives up the focus, so that the next arrow key steers.
addEventListener("pointerdown", () => (isKeyboardEditing = false));
for (const eventName of ["click", "change"]) {
  getElement("settings").addEventListener(eventName, (event) => isKeyboardEditing || event.target.blur());
}
getElement("target").addEventListener("input", (event) => {
  lastTargetChangeMs = performance.now();
  pendingTargetMph = Number(event.target.value);
});
getElement("finish")?.addEventListener("click", () => sendControls({ finish: true }, {}));

function readGamepad() {
  const gamepad = [...(navigator.getGamepads?.() ?? [])].find(Boolean);
  const applyDeadZone = (value) => (Math.abs(value) > GAMEPAD_DEAD_ZONE ? value : 0);
  const readButton = (index) => gamepad?.buttons[index]?.value ?? 0;
  const findPressedValue = (valuesByButton) => Object.entries(valuesByButton).find(([index]) => readButton(index) > 0.5)?.[1];
  return {
    stick: applyDeadZone(gamepad?.axes[0] ?? 0),
    pedal: applyDeadZone(readButton(THROTTLE_BUTTON) - readButton(BRAKE_BUTTON)),
    command: findPressedValue(COMMAND_BUTTONS),
    turnSignal: findPressedValue(TURN_SIGNAL_BUTTONS),
  };
}

const mapPressedKeys = (valuesByCode) => [...pressedKeys].map((code) => valuesByCode[code]).filter(Boolean);

function readCommand(gamepad, nowMs) {
  const briefCommand = nowMs - lastCommand.timeMs < MIN_COMMAND_MS ? lastCommand.name : "follow";
  return gamepad.command ?? mapPressedKeys(COMMAND_KEYS).at(-1) ?? briefCommand;
}

function updateSteering(steering, stick, direction, elapsedS) {
  if (stick) return stick * Math.abs(stick); // quadratic, for finer control near the center
  if (direction && direction * steering >= 0) return steering + direction * STEERING_RATE_PER_S * elapsedS;
  return steering - Math.sign(steering) * Math.min(Math.abs(steering), CENTERING_RATE_PER_S * elapsedS);
}

// Held inputs are repeated, because the server lets each expire: a closed tab sends no key release.
async function runControlLoop() {
  let steering = 0;
  let previousCommand = "follow";
  let lastMs = performance.now();
  for (;;) {
    const nowMs = performance.now();
    const elapsedS = Math.min(nowMs - lastMs, 100) / 1000;
    lastMs = nowMs;
    const gamepad = readGamepad();
    const keys = new Set(mapPressedKeys(CONTROL_KEYS));
    steering = clamp(updateSteering(steering, gamepad.stick, keys.has("right") - keys.has("left"), elapsedS));
    if (gamepad.stick || gamepad.pedal) isRecording = true;
    if (gamepad.stick || gamepad.pedal || keys.size) lastInputMs = nowMs;

    const isActive = isLive && !document.hidden;
    const wasOverriding = isOverriding;
    isOverriding = isActive && (isTeleoperation ? isRecording : getElement("hold-control").checked || nowMs - lastInputMs < RELEASE_DELAY_MS);
    const message = {};
    if (isOverriding) Object.assign(message, { steering, throttle: clamp(gamepad.pedal + keys.has("up") - keys.has("down")) || null });
    else if (wasOverriding) message.steering = null;
    const command = isActive ? readCommand(gamepad, nowMs) : "follow";
    if (command !== "follow" || previousCommand !== "follow") message.command = command;
    previousCommand = command;
    if (isActive && gamepad.turnSignal) message.indicator = gamepad.turnSignal;
    if (pendingTargetMph !== null) message.target_mph = pendingTargetMph;
    pendingTargetMph = null;
    if (Object.keys(message).length) await sendControls(message);
    await sleep((isOverriding ? CONTROL_INTERVAL_MS : 2 * CONTROL_INTERVAL_MS) - (performance.now() - nowMs));
  }
}

// Display

const cameraContext = getElement("camera").getContext("2d", { alpha: false });
const saliencyContext = new OffscreenCanvas(160, 80).getContext("2d");
const saliencyPixels = saliencyContext.createImageData(160, 80);
// The RGBA value for each byte of a mask. Drawing shares the cores with the simulator and the server.
const SALIENCY_COLORS = Uint32Array.from({ length: 256 }, (_, value) => ((255 * Math.min(1.2 * (value / 255) ** 1.5, 0.75)) << 24) | 0xc840ff);
const SIGNED_FORMAT = new Intl.NumberFormat("en", { signDisplay: "exceptZero", minimumFractionDigits: 2, maximumFractionDigits: 2 });

async function drawView(view) {
  const { width, height } = cameraContext.canvas;
  const image = await createImageBitmap(new Blob([Uint8Array.fromBase64(view.jpeg)]));
  cameraContext.drawImage(image, 0, 0, width, height);
  if (view.views) getElement("perception").src = `data:image/jpeg;base64,${view.views}`;
  if (view.mask) {
    const mask = Uint8Array.fromBase64(view.mask);
    const rgbaValues = new Uint32Array(saliencyPixels.data.buffer);
    for (let index = 0; index < rgbaValues.length; index++) rgbaValues[index] = SALIENCY_COLORS[mask[index]];
    saliencyContext.putImageData(saliencyPixels, 0, 0);
    cameraContext.drawImage(saliencyContext.canvas, 0, 0, width, height);
  }
  Object.assign(cameraContext, { strokeStyle: view.person ? "#fbbf24" : "#40ff80", lineWidth: 3.5, lineCap: "round" });
  cameraContext.beginPath();
  for (const [column, row] of view.path) cameraContext.lineTo((column * width) / image.width, (row * height) / image.height);
  cameraContext.stroke();
  image.close();
}

// Unchanged text is left alone, so that it can be selected and a screen reader announces it once.
function setText(id, text) {
  const element = getElement(id);
  if (element && element.textContent !== text) element.textContent = text;
}

function showMessages(id, messages) {
  if (getElement(id).textContent === messages.join("")) return;
  getElement(id).replaceChildren(...messages.map((textContent) => Object.assign(document.createElement("p"), { textContent })));
}

function showConnectionState(text, style = "", warning = null) {
  setText("connection", text);
  getElement("connection").className = `badge ${style}`;
  showMessages("warning", warning ? [warning] : []);
}

function setLive(value) {
  isLive = value;
  document.body.classList.toggle("stale", !isLive);
  getElement("settings").disabled = !isLive;
  if (!isLive) showMessages("notices", []);
}

let lastFrame = { count: null, timeMs: 0 };

function hasFrameTimedOut(view) {
  const isPaused = isTeleoperation && !view.person;
  if (view.frames !== lastFrame.count || isPaused || !view.connected) lastFrame = { count: view.frames, timeMs: performance.now() };
  return performance.now() - lastFrame.timeMs > FRAME_TIMEOUT_MS;
}

function showController(view) {
  const isTimedOut = hasFrameTimedOut(view);
  document.body.classList.toggle("stale", isTimedOut || !view.connected);
  if (!view.connected) showConnectionState("Waiting for the simulator", "", view.problem);
  else if (isTimedOut) showConnectionState("No new frames", "alarm", view.problem ?? "The simulator or the model has stopped responding.");
  else if (view.other_driver) showConnectionState(`Another viewer is ${isTeleoperation ? "recording" : "in control"}`, "", isOverriding ? "Your input is ignored until they release control." : view.problem);
  else if (view.person) showConnectionState(isTeleoperation ? "Recording" : "You are in control", "operator", view.problem);
  else if (isTeleoperation) showConnectionState("Paused", "", "Press an arrow key to drive.");
  else showConnectionState(`The ${view.driver === "expert" ? "expert" : "model"} is in control${view.alarms.length ? " (alarm active)" : ""}`, view.alarms.length ? "alarm" : "model", view.problem);
}

function describeThrottleSource(view) {
  if (view.throttle_source === "person") return view.other_driver ? "Another viewer's" : "Yours";
  if (view.throttle_source === "model") return view.driver === "expert" ? "The expert's" : "The model's";
  return THROTTLE_SOURCES[view.throttle_source];
}

function describeCommandSource(view) {
  if (!view.operator_command) return hasRoute ? "The route's" : "Not yours";
  const owner = view.other_navigator ? "Another viewer's" : "Yours";
  return hasRoute ? `${owner}: route updated` : owner;
}

function showValues(view) {
  for (const name of ["steering", "throttle"]) {
    setText(name, SIGNED_FORMAT.format(view[name]));
    getElement(`${name}-bar`).style.transform = `scaleX(${view[name]})`;
  }
  setText("throttle-source", view.frames ? describeThrottleSource(view) : "");
  const { unit = "mph", perMph = 1 } = getElement("speed").dataset;
  setText("speed", `${(view.speed_mph * perMph).toFixed(1)} ${unit}`);
  setText("command", view.operator_command ?? view.command);
  setText("command-source", describeCommandSource(view));
  getElement("command-source")?.classList.toggle("operator", Boolean(view.operator_command));
  setText("resets", String(view.resets));
  setText("frames", view.frames.toLocaleString());
  setText("fps", view.fps === null ? "-" : `${view.fps.toFixed(0)} fps`);
  setText("reply", view.reply_ms === null ? "-" : `${view.reply_ms.toFixed(2)} ms`);
  if (performance.now() - lastTargetChangeMs > 500) getElement("target").value = view.target_mph;
  setText("target-text", `${Math.round(view.target_mph)} mph`);
}

function showResult({ outputs, errors, is_interrupted: isInterrupted }) {
  if (errors.length) showConnectionState("Ended with an error", "alarm");
  else if (isInterrupted) showConnectionState("Stopped", "", "steerclone has stopped. See the terminal for its result.");
  else showConnectionState("Finished", "model");
  showMessages("errors", errors);
  showMessages("result", outputs.length ? outputs : errors.length ? [] : ["Nothing was saved."]);
}

function showView(view) {
  setLive(!view.saving);
  showValues(view);
  showMessages("errors", view.save_errors.map((error) => `Saving failed. ${error}`));
  if (view.result) showResult(view.result);
  else if (view.saving) showConnectionState("Saving");
  else {
    showController(view);
    showMessages("notices", view.notices);
  }
}

function showFailure(error) {
  setLive(false);
  if (error.name === "TimeoutError") showConnectionState("Not responding", "alarm", "steerclone is not responding. These values are old, and your input has no effect.");
  else if (error.status === 403) showConnectionState("Access denied", "alarm", "This page's token is not valid for the run on this port. Open the URL that it printed.");
  else showConnectionState("Stopped", "", "steerclone has stopped, or cannot be reached. See the terminal for its result.");
}

async function fetchView() {
  const url = `view.json?${query}${getElement("saliency")?.checked ? "&saliency" : ""}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (!response.ok) throw Object.assign(new Error(response.statusText), { status: response.status });
  return response.json();
}

async function runViewLoop() {
  let timeoutCount = 0;
  let hasResult = false; // the result stays on the page until a new run replaces it
  for (;;) {
    const startMs = performance.now();
    if (document.hidden) lastFrame.count = null; // a live drive pauses meanwhile
    else {
      try {
        const view = await fetchView();
        if (view.run_id !== runId) return location.reload(); // the page was rendered for another run
        timeoutCount = 0;
        hasResult = Boolean(view.result);
        showView(view);
        if (view.jpeg) await drawView(view).catch(() => {}); // a corrupted image is not a lost connection
      } catch (error) {
        lastFrame.count = null;
        const isTimeout = error.name === "TimeoutError";
        timeoutCount = isTimeout ? timeoutCount + 1 : 0;
        if (!hasResult && (!isTimeout || timeoutCount >= MAX_TIMEOUT_COUNT)) showFailure(error);
        if (!isTimeout) await sleep(RETRY_INTERVAL_MS);
      }
    }
    await sleep((isOverriding ? CONTROL_INTERVAL_MS : VIEW_INTERVAL_MS) - (performance.now() - startMs));
  }
}

runControlLoop();
runViewLoop();
