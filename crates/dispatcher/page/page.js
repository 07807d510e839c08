// Draws page.json once a second. Text goes in only through textContent, so none becomes markup.

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 5000;
const MAX_ROWS = 100;
const TOKEN_KEY = "forebay-token";

const $ = (selector) => document.querySelector(selector);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const percent = (share) => `${Math.round(100 * share)}%`;
const size = (bytes) => (bytes < 2 ** 30 ? `${whole(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const ago = (seconds) => (seconds < 120 ? `${whole(seconds)} s ago` : `${whole(seconds / 60)} min ago`);

// A column is its heading, its class, and its text for a row.
const JOBS = [
  ["Job", "", (job) => job.id.slice(0, 8)],
  ["Source", "prose", (job) => job.source],
  ["Ranks", "number", (job) => job.readers[0]?.world_size ?? 0],
  ["Epoch", "number", (job) => job.readers[0]?.epoch ?? ""],
  ["Records/s", "number", (job) => whole(job.records_per_second)],
  ["Wanted", "number", (job) => whole(job.demand_records_per_second)],
  ["Waiting", "number", (job) => percent(job.wait_share)],
  ["Worst rank", "number", ({ readers: [worst] }) => (worst ? `${worst.rank}: ${percent(worst.wait_share)}` : "")],
  ["State", "prose", (job) => job.verdict],
];
const RUNS = [
  ["Run", "prose", (run) => run.name || "(no name)"],
  ["Team", "", (run) => run.team ?? ""],
  ["Host", "prose", (run) => run.host],
  ["Job", "", (run) => run.job_id?.slice(0, 8) ?? ""],
  ["Ranks", "number", (run) => (run.job_id ? `${run.readers} of ${run.world_size}` : run.readers)],
  ["Epoch", "number", (run) => run.epoch],
  ["Records/s", "number", (run) => whole(run.records_per_second)],
  ["Waiting", "number", (run) => percent(run.wait_share)],
  ["CPU", "number", (run) => `${whole(run.cpu_seconds)} s`],
  ["Read", "number", (run) => size(run.bytes_read)],
  ["Workers needed", "number", (run) => run.needed_workers.toFixed(1)],
  ["State", "prose", (run) => run.error ?? run.progress ?? run.state],
];
const WORKERS = [
  ["Address", "", (worker) => worker.address],
  ["State", "prose", (worker) => (worker.set_aside ? `${worker.state}: ${worker.set_aside}` : worker.state)],
  ["Busy", "share", (worker) => percent(worker.busy_share)],
  ["Storage wait", "share", (worker) => percent(worker.storage_share)],
  ["Threads", "number", (worker) => worker.threads],
  ["Memory", "number", (worker) => size(worker.memory_bytes)],
  ["Records/s", "number", (worker) => whole(worker.records_per_second)],
  ["Records made", "number", (worker) => whole(worker.records)],
];
const ERRORS = [
  ["When", "", (error) => ago(error.age_seconds)],
  ["What", "bad", (error) => error.event + (error.count > 1 ? ` ×${error.count}` : "")],
  ["Message", "prose", (error) => error.message],
];

// Leaves text that has not changed alone, so that it can be selected and copied.
function write(node, value) {
  if (node.textContent !== String(value)) node.textContent = value;
}

function fill(table, columns, items, none) {
  const shown = items.slice(0, MAX_ROWS);
  if (!table.tHead) {
    const row = table.createTHead().insertRow();
    for (const [textContent, className] of columns) {
      row.append(Object.assign(document.createElement("th"), { textContent, className, scope: "col" }));
    }
    table.createTBody();
  }
  const body = table.tBodies[0];
  while (body.rows.length > shown.length) body.deleteRow(-1);
  shown.forEach((item, place) => {
    const row = body.rows[place] ?? body.insertRow();
    columns.forEach(([heading, className, text], column) => {
      const cell = row.cells[column] ?? Object.assign(row.insertCell(), { className });
      cell.dataset.heading = heading;
      write(cell, text(item));
      if (className === "share") cell.style.setProperty("--share", cell.textContent);
    });
  });
  table.hidden = !shown.length;
  const more = items.length - shown.length;
  write(table.nextElementSibling, more ? `And ${whole(more)} more.` : shown.length ? "" : none);
}

// Draws the figures called `names` from 0 to `most`, and fills the area under the last.
function plot(svg, history, names, most, label) {
  const add = (tag, attributes) => {
    const node = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [42, width - 2, 12, height - 20];
  const oldest = history.at(-1)?.age ?? 0;
  const span = [30, 60, 120].find((seconds) => oldest <= seconds) ?? 300;
  const x = (age) => right - ((right - left) * age) / span;
  const y = (value) => bottom - ((bottom - top) * value) / most;
  svg.replaceChildren();
  for (const value of [0, most / 2, most]) {
    add("line", { x1: left, x2: right, y1: y(value), y2: y(value) });
    add("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }).textContent = label(value);
  }
  add("text", { x: left, y: height - 4 }).textContent = ago(span);
  add("text", { x: right, y: height - 4, "text-anchor": "end" }).textContent = "now";
  if (!history.length) return;
  const points = (name) => history.map((sample) => `${x(sample.age)},${y(sample[name])}`).join(" ");
  const floor = `${x(oldest)},${bottom} ${x(history[0].age)},${bottom}`;
  add("polygon", { class: names.at(-1), points: `${points(names.at(-1))} ${floor}` });
  for (const name of names) add("polyline", { class: name, points: points(name) });
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => unit * factor >= value);
}

function draw({ jobs, runs, workers, errors, history, desired_workers, version }) {
  jobs.sort((a, b) => a.source.localeCompare(b.source));
  workers.sort((a, b) => a.address.localeCompare(b.address, "en", { numeric: true }));
  const serving = workers.filter((worker) => worker.state === "serving").length;
  const [worst] = jobs.filter((job) => job.readers.length).sort((a, b) => b.wait_share - a.wait_share);
  write($("#verdict"), worst?.verdict ?? runs.find((run) => run.progress)?.progress ?? "no trainer is reading");
  const isFed = worst?.bottleneck === "none" && !worst.error && serving;
  $("#verdict").className = !worst ? "" : isFed ? "good" : "bad";
  write($("#version"), version);
  write($("#rate"), whole(jobs.reduce((sum, job) => sum + job.records_per_second, 0)));
  write($("#wait"), percent(worst?.wait_share ?? 0));
  write($("#serving"), whole(serving));
  write($("#desired"), whole(desired_workers));
  // A team's token gets no history, which is that of all teams.
  $(".plots").hidden = !history.length;
  const most = roundUp(Math.max(10, ...history.map((sample) => sample.demand)));
  plot($("#throughput"), history, ["demand", "rate"], most, brief);
  plot($("#starvation"), history, ["storage", "busy", "wait"], 1, percent);
  fill($("#jobs"), JOBS, jobs, "None. A job starts when a trainer opens a loader on this service.");
  fill($("#runs"), RUNS, runs.sort((a, b) => a.name.localeCompare(b.name)), "None.");
  fill($("#workers"), WORKERS, workers, "None. Start one with forebay worker.");
  fill($("#errors"), ERRORS, errors, "None in the last hour.");
}

function notify(text) {
  write($("#notice"), text);
  $("#notice").hidden = !text;
  $("main").classList.toggle("stale", Boolean(text));
}

function askForToken() {
  $("main").hidden = true;
  write($("#verdict"), "");
  $("#login").hidden = false;
  $("#token").focus();
  return new Promise((resolve) => {
    $("#login").onsubmit = (event) => {
      event.preventDefault();
      resolve($("#token").value.trim());
      $("#login").reset();
      $("#login").hidden = true;
    };
  });
}

// The token is sent only once the dispatcher has asked for it. One that needs TLS never asks.
let token = null;

async function refresh() {
  // A header cannot hold some characters, and no token has them.
  const headers = token === null ? {} : { authorization: `Bearer ${token.replace(/[^ -~]/g, "?")}` };
  const response = await fetch("page.json", { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) {
    const figures = await response.json();
    notify("");
    $("main").hidden = false;
    return draw(figures);
  }
  const reason = (await response.text()) || `the dispatcher answered ${response.status}`;
  if (response.status !== 401) return notify(reason);
  if (token !== null || !sessionStorage.getItem(TOKEN_KEY)) {
    sessionStorage.removeItem(TOKEN_KEY);
    notify(reason);
    sessionStorage.setItem(TOKEN_KEY, await askForToken());
  }
  token = sessionStorage.getItem(TOKEN_KEY);
  return refresh();
}

function takeLinkedToken() {
  if (!location.hash.startsWith("#token=")) return false;
  // Base64 tokens hold plus signs, which would be read as spaces.
  const linked = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B"));
  sessionStorage.setItem(TOKEN_KEY, linked.get("token"));
  window.history.replaceState(null, "", location.pathname);
  return true;
}

takeLinkedToken();
addEventListener("hashchange", () => takeLinkedToken() && location.reload());
for (;;) {
  await refresh().catch((error) => {
    console.error(error);
    write($("#verdict"), "");
    notify("the dispatcher does not answer; trying again");
  });
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
}
