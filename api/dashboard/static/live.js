// Keeps a page current. Only the sections that changed are replaced, so that reading is not disturbed.
"use strict";

const main = document.querySelector("main");
const sectionsOf = (page) => [...page.querySelectorAll("main > section[id]")];
const asServed = new Map(sectionsOf(document).map((section) => [section.id, section.outerHTML]));
let timer;

function replaceSection(old, section) {
  const focused = old.contains(document.activeElement) && document.activeElement;
  const focusedId = focused && (focused.id || focused.closest("details")?.id);
  for (const open of old.querySelectorAll("details[open]")) section.querySelector(`#${open.id}`)?.setAttribute("open", "");
  old.querySelectorAll("[data-chart]").forEach((holder) => resized.unobserve(holder));
  old.replaceWith(section);
  enliven(section);
  const again = focusedId && document.getElementById(focusedId);
  if (again) (again.querySelector("summary") ?? again).focus({ preventScroll: true });
}

async function refresh() {
  clearTimeout(timer);
  const stale = document.getElementById("stale");
  try {
    const response = await fetch(location.href);
    if ([401, 404].includes(response.status)) return location.reload();
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const section of sectionsOf(page)) {
      const old = document.getElementById(section.id);
      if (asServed.get(section.id) === section.outerHTML || old.querySelector("dialog[open]")) continue;
      asServed.set(section.id, section.outerHTML);
      replaceSection(old, section);
    }
    main.dataset.every = page.querySelector("main").dataset.every ?? "";
    stale.textContent = "";
  } catch {
    stale.textContent = "The service does not answer, so this page may be out of date.";
    main.dataset.every ||= 5;
  }
  refreshLater();
}

function refreshLater() {
  clearTimeout(timer);
  if (main.dataset.every) timer = setTimeout(() => (document.hidden ? refreshLater() : refresh()), main.dataset.every * 1000);
}

function followRun(url) {
  // The service may share its cores with a trial, so the page is rendered again only when there is news.
  const events = new EventSource(url);
  let [hasNews, phase] = [false, null];
  events.addEventListener("message", () => (hasNews = true));
  events.addEventListener("progress", ({ data }) => {
    const run = JSON.parse(data);
    if (hasNews || run.phase !== phase) refresh();
    [hasNews, phase] = [false, run.phase];
    document.getElementById("spent")?.setAttribute("value", run.spent_s);
    document.getElementById("activity")?.replaceChildren(run.activity);
  });
  events.addEventListener("end", () => {
    events.close();
    refresh();
  });
  events.addEventListener("error", () => {
    refresh();
    if (events.readyState === EventSource.CLOSED) setTimeout(() => followRun(url), 5000);
  });
}

if (main.dataset.events) followRun(main.dataset.events);
refreshLater();
