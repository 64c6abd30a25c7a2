// Whatever a model, a user or the server says enters the page as a text node, never as markup.
const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
let info, running;
let messages = [];

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function showError(text = "") {
  ui.error.textContent = text;
  ui.error.hidden = !text;
}

// Addresses are relative, so that the page also works under a proxy's prefix.
async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (ui.key.value) headers.Authorization = `Bearer ${ui.key.value}`;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw new Error(`The server cannot be reached (${error.message}).`);
  });
  if (response.ok) return response;
  if (response.status === 401) {
    ui.login.hidden = false;
    ui.key.focus();
    throw new Error(ui.key.value ? "The server does not accept this API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answers with status ${response.status}.`);
}

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  const names = data.filter((card) => !card.parent).map((card) => card.id);
  ui.models.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  ui.models.hidden = names.length < 2;
  ui.models.onchange = connect;
}

async function connect() {
  try {
    if (!ui.models.length) await listModels();
    ui.composer.hidden = true;
    if (!ui.models.hidden) ui.model.textContent = `Loading ${ui.models.value}…`;
    const name = ui.models.value;
    const report = await (await call(`report?${new URLSearchParams({ model: name })}`)).json();
    if (name !== ui.models.value) return; // Another has been chosen meanwhile.
    info = report;
  } catch (error) {
    return showError(error.message);
  }
  showError();
  document.title = ui.model.textContent = info.model;
  ui.report.replaceChildren(...info.report.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  ui.login.hidden = true;
  ui.composer.hidden = ui.side.hidden = false;
  ui.attach.hidden = !info.takes_images;
  ui.prompt.focus();
}

function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    const image = element("img", { alt: file.name });
    const button = element("button", { type: "button", title: `Remove ${file.name}`, onclick: () => button.remove() }, image);
    reader.onload = () => (image.src = reader.result);
    reader.onerror = () => {
      button.remove();
      showError(`${file.name} cannot be read.`);
    };
    reader.readAsDataURL(file);
    ui.attached.append(button);
  }
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}

class Answer {
  thoughts = element("p");
  reasoning = element("details", { className: "reasoning", open: true, hidden: true }, element("summary", {}, "Reasoning"), this.thoughts);
  text = element("p", { className: "text", dir: "auto" });
  stats = element("p", { className: "stats" });
  node = element("div", { className: "assistant", ariaBusy: "true" }, this.reasoning, this.text, this.stats);
  start = performance.now();

  add({ choices: [choice], usage }) {
    const follows = ui.scroller.scrollHeight - ui.scroller.scrollTop - ui.scroller.clientHeight < 40;
    if (choice?.delta.content) this.text.append(choice.delta.content);
    if (choice?.delta.reasoning_content) {
      this.thoughts.append(choice.delta.reasoning_content);
      this.reasoning.hidden = false;
    }
    if (usage?.completion_tokens) this.count(usage.completion_tokens);
    if (choice?.finish_reason === "length") this.stats.append(" · cut at the token limit");
    if (follows) this.node.scrollIntoView({ block: "end" });
  }

  // The rate leaves out the wait for the first token.
  count(tokens) {
    if (tokens === this.tokens) return;
    this.tokens = tokens;
    const now = performance.now();
    const first = (this.first ??= { tokens, time: now });
    const rate = (1000 * (tokens - first.tokens)) / Math.max(now - first.time, 1);
    const parts = [rate && `${rate.toFixed(1)} tokens/s`, `${tokens} token${tokens > 1 ? "s" : ""}`, `first after ${Math.round(first.time - this.start)} ms`];
    this.stats.textContent = parts.filter(Boolean).join(" · ");
  }
}

function requestFor(chat) {
  return JSON.stringify({
    model: info.model,
    messages: ui.system.value ? [{ role: "system", content: ui.system.value }, ...chat] : chat,
    temperature: ui.temperature.value ? ui.temperature.valueAsNumber : null,
    max_completion_tokens: ui.limit.value ? ui.limit.valueAsNumber : null,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  });
}

function setRunning(controller) {
  running = controller;
  ui.send.hidden = ui.clear.disabled = ui.models.disabled = Boolean(running);
  ui.stop.hidden = !running;
}

async function send() {
  const text = ui.prompt.value;
  const attached = [...ui.attached.children];
  const images = attached.map((button) => button.firstChild);
  if (running || !(text.trim() || images.length) || images.some((image) => !image.src)) return;
  const parts = images.map((image) => ({ type: "image_url", image_url: { url: image.src } }));
  const message = { role: "user", content: parts.length ? [...parts, { type: "text", text }] : text };
  const question = element("div", { className: "user" }, ...images.map((image) => image.cloneNode()), element("p", { className: "text", dir: "auto" }, text));
  const answer = new Answer();

  showError();
  ui.prompt.value = "";
  ui.attached.replaceChildren();
  ui.chat.append(question, answer.node);
  answer.node.scrollIntoView({ block: "end" });
  setRunning(new AbortController());
  try {
    const options = { method: "POST", body: requestFor([...messages, message]), signal: running.signal };
    for await (const chunk of chunksOf(await call("v1/chat/completions", options))) answer.add(chunk);
  } catch (error) {
    if (!running.signal.aborted) showError(error.message);
    if (!answer.node.querySelector("p:not(:empty)")) {
      // Nothing came, so the message goes back to be edited. In the history it would fail every later turn.
      question.remove();
      answer.node.remove();
      ui.prompt.value = text + ui.prompt.value;
      return ui.attached.prepend(...attached);
    }
    answer.stats.append(running.signal.aborted ? " · stopped" : " · failed");
  } finally {
    answer.node.ariaBusy = "false";
    setRunning(null);
  }
  messages.push(message, { role: "assistant", content: answer.text.textContent });
}

for (const [form, action] of [[ui.login, connect], [ui.composer, send]]) {
  form.onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}
ui.prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
};
ui.prompt.onpaste = (event) => {
  if (info.takes_images) attach([...event.clipboardData.files].filter((file) => file.type.startsWith("image/")));
};
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => {
  attach(ui.files.files);
  ui.files.value = "";
};
ui.stop.onclick = () => running.abort();
ui.clear.onclick = () => {
  messages = [];
  ui.chat.replaceChildren();
  showError();
  ui.prompt.focus();
};
connect();
