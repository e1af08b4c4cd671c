// Keeps #live up to date, without taking away what the reader is using.
import { plotCharts, eraseCharts } from "./charts.js";

const PERIOD_MS = 3000;
const PATIENCE_MS = 8000;
const live = document.getElementById("live");
const stale = document.getElementById("stale");

// On a touch screen, whatever was last tapped stays hovered.
const pointedAt = () => matchMedia("(hover: hover)").matches && live.querySelector(".chart:hover");
const selected = () => getSelection().toString() && live.contains(getSelection().anchorNode);
// A control that is replaced between press and release gets no click.
const inUse = () => pointedAt() || selected() || live.querySelector("a:active, button:active, [aria-busy]");
const focusable = () => [...live.querySelectorAll("a, button, summary, [tabindex]")];
const identity = (element) => `${element.textContent}|${element.getAttribute("href")}|${element.getAttribute("aria-label")}`;

function replaceWith(fresh) {
  const focused = live.contains(document.activeElement) && identity(document.activeElement);
  const scrolled = [...live.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
  eraseCharts(live);
  live.replaceChildren(...fresh.childNodes);
  live.querySelectorAll(".scroll").forEach((each, place) => (each.scrollLeft = scrolled[place] ?? 0));
  focusable().find((each) => identity(each) === focused)?.focus({ preventScroll: true });
  plotCharts();
}

async function refresh() {
  if (!document.hidden && !inUse()) {
    const reply = await fetch(live.dataset.url, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
    if (reply?.redirected && !document.getElementById("signed-out").hidden) return setTimeout(refresh, PERIOD_MS);
    if (reply?.redirected || reply?.status === 404) return location.assign(live.dataset.url);
    const page = reply?.ok && (await reply.text().catch(() => null));
    stale.hidden = Boolean(page);
    if (page && !inUse()) replaceWith(new DOMParser().parseFromString(page, "text/html").getElementById("live"));
  }
  setTimeout(refresh, PERIOD_MS);
}

plotCharts();
setTimeout(refresh, PERIOD_MS);
