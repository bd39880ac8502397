// The editor's zoomable timeline, and the overview of the whole recording below it. The horizontal axis is the row.

const MIN_VISIBLE_ROWS = 20;
const INITIAL_VISIBLE_ROWS = 1200;
const WHEEL_ZOOM_FACTOR = 1.25;
const MIN_RUN_WIDTH_PX = 2;
const FINDING_HEIGHT_PX = 7;
const AXIS_HEIGHT_PX = 16;
const TICK_SPACING_PX = 110;

const style = getComputedStyle(document.documentElement);
export const getColor = (name) => style.getPropertyValue(`--${name}`);
export const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

export function formatTime(timeS) {
  const tenths = Math.round(10 * timeS);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

/** A canvas that shows `rowCount` rows from `firstRow`, in CSS pixels. Row i spans i to i + 1. */
class Plot {
  constructor(canvas, firstRow, rowCount) {
    this.width = canvas.clientWidth;
    this.height = canvas.clientHeight;
    this.firstRow = firstRow;
    this.rowCount = rowCount;
    canvas.width = Math.round(this.width * devicePixelRatio); // also clears it
    canvas.height = Math.round(this.height * devicePixelRatio);
    this.context = canvas.getContext("2d");
    this.context.scale(devicePixelRatio, devicePixelRatio);
  }

  getX(row) {
    return ((row - this.firstRow) / this.rowCount) * this.width;
  }

  fillRuns(runs, colorName, opacity, height = this.height) {
    this.context.beginPath();
    for (const [firstRow, lastRow] of runs) {
      const x = this.getX(firstRow);
      this.context.rect(x, 0, Math.max(this.getX(lastRow + 1) - x, MIN_RUN_WIDTH_PX), height);
    }
    this.context.fillStyle = getColor(colorName);
    this.context.globalAlpha = opacity;
    this.context.fill();
    this.context.globalAlpha = 1;
  }

  drawVerticalLines(rows, colorName, dashes = []) {
    this.context.beginPath();
    const columns = new Set(rows.map((row) => Math.floor(this.getX(row))));
    for (const column of columns) {
      if (column < 0 || column > this.width) continue;
      this.context.moveTo(column + 0.5, 0);
      this.context.lineTo(column + 0.5, this.height);
    }
    this.context.setLineDash(dashes);
    this.stroke(colorName);
    this.context.setLineDash([]);
  }

  /** Draws values from -limit to limit. Rows that share a pixel column are reduced to their extremes, to keep spikes. */
  drawSeries(values, colorName, top, bottom, limit = 1) {
    const getY = (value) => top + ((1 - clamp(value / limit, -1, 1)) / 2) * (bottom - top);
    const stride = Math.max(1, Math.floor(this.rowCount / this.width));
    const endRow = Math.min(values.length, this.firstRow + this.rowCount + 1);
    let isConnected = false;
    this.context.beginPath();
    for (let row = Math.max(0, Math.floor(this.firstRow / stride) - 1) * stride; row < endRow; row += stride) {
      let minimum = Infinity;
      let maximum = -Infinity;
      for (let index = row; index < Math.min(row + stride, values.length); index++) {
        if (values[index] === null) continue;
        minimum = Math.min(minimum, values[index]);
        maximum = Math.max(maximum, values[index]);
      }
      const hasValue = minimum <= maximum;
      if (hasValue) {
        const x = this.getX(row + stride / 2);
        if (isConnected) this.context.lineTo(x, getY(minimum));
        else this.context.moveTo(x, getY(minimum));
        this.context.lineTo(x, getY(maximum));
      }
      isConnected = hasValue;
    }
    this.stroke(colorName);
  }

  drawZeroLine(top, bottom) {
    this.context.fillStyle = getColor("grid");
    this.context.fillRect(0, Math.round((top + bottom) / 2), this.width, 1);
  }

  drawText(text, x, y) {
    this.context.font = "11px system-ui, sans-serif";
    this.context.fillStyle = getColor("muted");
    this.context.fillText(text, x, y);
  }

  stroke(colorName) {
    this.context.strokeStyle = getColor(colorName);
    this.context.lineJoin = "bevel";
    this.context.stroke();
  }
}

export class Timeline {
  /** `onSeek(row)` and `onSelect(anchorRow, row)` are called while the user drags, and `onZoom()` after a zoom. */
  constructor(canvas, overviewCanvas, recording, { onSeek, onSelect, onZoom }) {
    this.canvas = canvas;
    this.overviewCanvas = overviewCanvas;
    this.recording = recording;
    this.onZoom = onZoom;
    this.totalRows = recording.lines.length;
    this.firstRow = 0;
    this.visibleRows = Math.min(this.totalRows, INITIAL_VISIBLE_ROWS);
    this.overviewCache = null;
    // A full-size car uses a small part of its steering range.
    const maxSteering = recording.steering.reduce((maximum, value) => Math.max(maximum, Math.abs(value)), 0);
    this.steeringLimit = Math.min(1, Math.floor(10 * maxSteering + 1.5) / 10);

    const getFraction = (event) => event.offsetX / event.target.clientWidth;
    const getVisibleRow = (event) => this.firstRow + clamp(getFraction(event), 0, 0.9999) * this.visibleRows;
    this.addDragListeners(canvas, getVisibleRow, onSeek, onSelect);
    this.addDragListeners(overviewCanvas, (event) => getFraction(event) * this.totalRows, onSeek, onSelect);
    const handleWheel = (event) => {
      event.preventDefault();
      if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        this.panTo(this.firstRow + (event.deltaX / canvas.clientWidth) * this.visibleRows);
        onZoom();
      } else {
        this.zoom(WHEEL_ZOOM_FACTOR ** clamp(event.deltaY / 100, -1, 1), getVisibleRow(event));
      }
    };
    canvas.addEventListener("wheel", handleWheel, { passive: false });
  }

  addDragListeners(canvas, getPosition, onSeek, onSelect) {
    const getRow = (event) => clamp(Math.floor(getPosition(event)), 0, this.totalRows - 1);
    let anchorRow = null; // set while a drag selects
    const handleMove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      const row = getRow(event);
      if (anchorRow !== null) onSelect(anchorRow, row);
      onSeek(row);
    };
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      event.preventDefault(); // or Shift would select the page's text
      document.activeElement?.blur();
      canvas.setPointerCapture(event.pointerId);
      anchorRow = event.shiftKey ? getRow(event) : null;
      handleMove(event);
    });
    canvas.addEventListener("pointermove", handleMove);
  }

  panTo(firstRow) {
    this.firstRow = clamp(firstRow, 0, this.totalRows - this.visibleRows);
  }

  /** Multiplies the number of visible rows by `factor`, and keeps `fixedRow` at its position. */
  zoom(factor, fixedRow) {
    const fraction = clamp((fixedRow - this.firstRow) / this.visibleRows, 0, 1);
    this.visibleRows = clamp(this.visibleRows * factor, MIN_VISIBLE_ROWS, this.totalRows);
    this.panTo(fixedRow - fraction * this.visibleRows);
    this.onZoom();
  }

  scrollIntoView(row) {
    if (row + 1 <= this.firstRow || row >= this.firstRow + this.visibleRows) this.panTo(row - this.visibleRows / 2);
  }

  /** `selection` and the elements of `excludedRuns` and `findingRuns` are [first row, last row]. */
  draw({ row, selection, excludedRuns, findingRuns, predicted }) {
    const { steering, throttle, episode_starts: episodeStarts, time_s: timesS } = this.recording;
    const plot = new Plot(this.canvas, this.firstRow, this.visibleRows);
    const bottom = plot.height - AXIS_HEIGHT_PX;
    const steeringLane = [FINDING_HEIGHT_PX + 3, 0.7 * bottom, this.steeringLimit];
    const throttleLane = [0.7 * bottom + 4, bottom];
    plot.drawZeroLine(...steeringLane);
    plot.drawZeroLine(...throttleLane);
    plot.drawVerticalLines(episodeStarts, "muted", [2, 3]);
    plot.drawSeries(throttle, "throttle", ...throttleLane);
    plot.drawSeries(steering, "logged", ...steeringLane);
    plot.drawSeries(predicted, "predicted", ...steeringLane);
    plot.drawText(`Steering \u00b1${this.steeringLimit}`, 4, steeringLane[0] + 10);
    plot.drawText("Throttle", 4, throttleLane[1] - 4);
    for (let x = 0; x < plot.width - TICK_SPACING_PX / 2; x += TICK_SPACING_PX) {
      plot.drawText(formatTime(timesS[Math.floor(this.firstRow + (x / plot.width) * this.visibleRows)]), x + 3, plot.height - 4);
    }

    const overview = new Plot(this.overviewCanvas, 0, this.totalRows);
    this.drawOverviewSteering(overview);
    overview.fillRuns([[this.firstRow, this.firstRow + this.visibleRows - 1]], "logged", 0.16);
    for (const target of [plot, overview]) {
      target.fillRuns(excludedRuns, "excluded", 0.35);
      target.fillRuns(findingRuns, "finding", 1, FINDING_HEIGHT_PX);
      target.fillRuns(selection ? [selection] : [], "throttle", 0.3);
      target.drawVerticalLines([row + 0.5], "warning");
    }
  }

  /** Reading every row for each frame of playback would be too slow, so the result is kept as an image. */
  drawOverviewSteering(overview) {
    const { width, height } = this.overviewCanvas;
    if (this.overviewCache?.width === width && this.overviewCache.height === height) {
      overview.context.drawImage(this.overviewCache, 0, 0, overview.width, overview.height);
    } else if (width) {
      overview.drawSeries(this.recording.steering, "muted", 2, overview.height - 2, this.steeringLimit);
      this.overviewCache = new OffscreenCanvas(width, height);
      this.overviewCache.getContext("2d").drawImage(this.overviewCanvas, 0, 0);
    }
  }
}
