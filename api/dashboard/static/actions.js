// What a user can do. Every change goes through the REST API.
"use strict";

async function request(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { "X-Trimtab-Actor": "dashboard", ...options.headers } });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The service answered ${response.status}.`);
}

async function post(path, body) {
  const sent = body instanceof File ? { body } : { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return (await request(`/api/v1${path}`, { method: "POST", ...sent })).json();
}

async function confirmDialog(form) {
  const error = form.querySelector(".error");
  try {
    const answer = await post(form.dataset.post, Object.fromEntries(new FormData(form)));
    if (answer.run) return location.assign(`/runs/${answer.run.id}`);
    form.closest("dialog").close();
    await refresh();
  } catch ({ message }) {
    error.textContent = message;
  }
}

// An export can be refused, which a plain link would save as if it were the file.
async function download(link) {
  try {
    const href = URL.createObjectURL(await (await request(link.href)).blob());
    Object.assign(document.createElement("a"), { href, download: link.download }).click();
  } catch ({ message }) {
    link.closest("dialog").querySelector(".error").textContent = message;
  }
}

function showErrors(form, message) {
  const names = [...form.elements].map((field) => field.name).filter(Boolean);
  const { model } = form.elements;
  for (const part of message.split(new RegExp(`; (?=(?:${names.join("|")})\\b[\\w.]*: )`))) {
    const [, named, text] = part.match(/^(\w+)[\w.]*: (.*)/s) ?? [];
    const field = names.includes(named) ? form.elements[named] : model.value && part.includes(model.value.trim()) && model;
    document.getElementById(`${field ? field.name : "form"}-error`).append(`${names.includes(named) ? text : part} `);
    if (!field) continue;
    field.ariaInvalid = "true";
    field.closest("details")?.setAttribute("open", "");
  }
  form.querySelector("[aria-invalid]")?.focus();
}

function specOf(form) {
  const given = [...new FormData(form)].filter(([, value]) => typeof value === "string" && value.trim());
  const spec = Object.fromEntries(given.map(([name, value]) => [name, value.trim()]));
  const terms = (spec.slo ?? "").split(",").filter((term) => term.trim()).map((term) => term.split(/<?=/));
  if (terms.some((term) => term.length !== 2)) throw new Error("slo: write each term as in ttft_p95=2s");
  spec.slo = Object.fromEntries(terms.map((term) => term.map((part) => part.trim())));
  if (Object.keys(spec.slo).length < terms.length) throw new Error("slo: a term is given twice");
  return spec;
}

const uploaded = new WeakMap();

async function submitEndpoint(form) {
  const sending = document.getElementById("sending");
  form.querySelectorAll(".error").forEach((error) => error.replaceChildren());
  form.querySelectorAll("[aria-invalid]").forEach((field) => (field.ariaInvalid = null));
  try {
    const [spec, [file]] = [specOf(form), form.elements.traffic.files];
    // The API would take this as a change of that endpoint.
    const listed = await (await request(`/api/v1/endpoints?limit=200&after=${encodeURIComponent((spec.name ?? "").slice(0, 63).slice(0, -1))}`)).json();
    if (listed.some(({ name }) => name === spec.name)) throw new Error("name: there is such an endpoint already");
    if (file && !uploaded.has(file)) {
      sending.textContent = `Uploading ${file.name}…`;
      uploaded.set(file, await post("/traffic", file).catch(({ message }) => Promise.reject(new Error(`traffic: ${message}`))));
    }
    sending.textContent = "Looking up the model…";
    location.assign(`/runs/${(await post("/endpoints", { ...spec, traffic: uploaded.get(file)?.id })).run.id}`);
  } catch ({ message }) {
    showErrors(form, message);
  }
  sending.textContent = "";
}

document.addEventListener("submit", async (event) => {
  event.preventDefault();
  const [form, button] = [event.target, event.target.querySelector("button.primary")];
  button.disabled = true;
  await (form.id === "new" ? submitEndpoint(form) : confirmDialog(form));
  button.disabled = false;
});

document.addEventListener("click", async (event) => {
  const { target } = event;
  if (target.dataset.open) document.getElementById(target.dataset.open).showModal();
  if (target.matches("[data-close]")) target.closest("dialog").close();
  if (target.matches("dialog a[download]")) {
    event.preventDefault();
    await download(target);
  }
  if (target.id === "sign-out") await request("/sign-out", { method: "POST" }).finally(() => location.assign("/sign-in"));
  if (target.id === "theme") {
    const shown = localStorage.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
    document.documentElement.dataset.theme = localStorage.theme = shown === "dark" ? "light" : "dark";
  }
});

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
