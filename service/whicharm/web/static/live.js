// Keeps #live up to date. An update that would move what the reader is on waits, and says so.
import { plotCharts } from "./charts.js";
import { keyOf, morph, parsed } from "./morph.js";

const PERIOD_MS = 3000;
const PATIENCE_MS = 8000;
const USABLE = "a, button, summary, tr, .chart";
const [live, stale, held] = ["live", "stale", "held"].map((id) => document.getElementById(id));
let waiting = null;

function inUse() {
  // On a touch screen, whatever was last tapped stays hovered.
  const pointed = [...live.querySelectorAll(matchMedia("(hover: hover)").matches ? ":hover" : ":active")].at(-1)?.closest(USABLE);
  const focused = live.querySelector(":focus-visible"), box = focused?.getBoundingClientRect();
  return [pointed, box?.bottom > 0 && box.top < innerHeight && focused].filter(Boolean);
}

// Two elements with the same identity show, or do, the same thing.
function identity(element, root) {
  const parts = [element.nodeName, element.matches("a, button") && element.textContent.trim(), element.getAttribute("href")];
  for (let each = element; each !== root; each = each.parentElement) parts.push(keyOf(each));
  return JSON.stringify(parts);
}

const counterpart = (wanted, root) => [...root.querySelectorAll(USABLE)].find((each) => identity(each, root) === wanted);

// Lays the fresh copy out, unseen, over the page.
function wouldMove(fresh, elements) {
  const trial = document.importNode(fresh, true);
  trial.id = "trial";
  trial.querySelectorAll("details").forEach((each) => (each.open = document.getElementById(each.id)?.open ?? false));
  live.append(trial);
  const moves = elements.some((element) => {
    const before = element.getBoundingClientRect(), after = counterpart(identity(element, live), trial)?.getBoundingClientRect();
    // A column may widen a little as its figures grow.
    return !after || Math.abs(after.top - before.top) > 1 || Math.abs(after.left - before.left) > before.width / 4;
  });
  trial.remove();
  return moves;
}

function update(isAskedFor = false) {
  const used = isAskedFor ? [] : inUse();
  const mustWait = waiting && (live.querySelector("[aria-busy]") || (used.length > 0 && wouldMove(waiting, used)));
  held.hidden = !mustWait;
  if (!waiting || mustWait) return;
  const focused = live.contains(document.activeElement) && identity(document.activeElement, live);
  morph(live, waiting);
  waiting = null;
  if (focused && !live.contains(document.activeElement)) counterpart(focused, live)?.focus({ preventScroll: true });
  plotCharts();
}

async function refresh() {
  if (!document.hidden) {
    const reply = await fetch(live.dataset.url, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
    if (reply?.redirected && !document.getElementById("signed-out").hidden) return setTimeout(refresh, PERIOD_MS);
    if (reply?.redirected || reply?.status === 404) return location.assign(live.dataset.url);
    const page = reply?.ok && (await reply.text().catch(() => null));
    // A proxy may answer with a page of its own.
    const fresh = page && parsed(page).getElementById("live");
    stale.hidden = Boolean(fresh);
    if (fresh) waiting = fresh;
    update();
  }
  setTimeout(refresh, PERIOD_MS);
}

held.addEventListener("click", () => update(true));
live.addEventListener("toggle", plotCharts, true);
live.addEventListener("click", (event) => event.target.id === "print" && print());
plotCharts();
setTimeout(refresh, PERIOD_MS);
