// The list of episodes, and the transcript of the chosen one.

const PAGE = 20;
// A service has clients where a run has steps.
const FIRST_COLUMN = DATA.columns.includes("client") ? "client" : "step";

function commandFor(episode) {
  const id = /^[\w.-]+$/.test(episode.episode_id) ? episode.episode_id : `'${episode.episode_id.replaceAll("'", "'\\''")}'`;
  return html("code", {}, `sandloop report ${DATA.run} --episode ${id}`);
}

function drawPiece(piece, episode) {
  if ("given" in piece) return html("span", { class: "given" }, visible(piece.given));
  if ("cut" in piece) {
    return html("span", { class: "cut" }, `${figure(piece.cut)} tokens are left out. To see them: `, commandFor(episode));
  }
  const tokens = piece.sampled.map(([text, logprob]) =>
    html("span", { class: "token", title: `log-probability ${figure(logprob)}` }, visible(text)),
  );
  return html("span", { class: "sampled" }, tokens);
}

function drawMessage([role, content]) {
  return html("pre", { class: role === "assistant" ? role : "" }, html("b", {}, visible(`${role}\n`)), visible(content));
}

function drawAmounts(title, id, amounts) {
  const items = amounts.map(([name, value]) => html("li", {}, `${visible(name)} `, html("b", {}, figure(value))));
  return items.length > 0 && [html("h4", {}, title), html("ul", { id, class: "amounts" }, items)];
}

function byReply(values = []) {
  return values.map((value, turn) => [`reply ${turn + 1}:`, value]);
}

function drawSegment(segment, index, episode) {
  const trained = episode.fate === "trained";
  const sampled = segment.sampled.reduce((sum, [start, end]) => sum + end - start, 0);
  const which = episode.transcript.segments.length > 1 ? `Segment ${index + 1}: ` : "";
  if (!segment.tokens) {
    const heading = `${which}${figure(segment.messages.length)} messages. The engine gave no tokens`;
    return html("div", {}, html("h4", {}, heading), segment.messages.map(drawMessage));
  }
  const use = { trained: "trained", served: "sampled" }[episode.fate] ?? "sampled, and none trained";
  const counts = `${figure(sampled)} of ${figure(segment.tokens)} tokens were ${use}`;
  const mask = svg(
    "svg",
    { class: "mask", viewBox: `0 0 ${segment.tokens} 1`, preserveAspectRatio: "none", role: "img", "aria-label": counts },
    segment.sampled.map(([start, end]) => svg("rect", { class: "mark", x: start, width: end - start, height: 1 })),
  );
  const key = html("span", { class: "token" }, trained ? "trained" : "sampled");
  const legend = html("p", { class: "legend" }, html("span", {}, key, " tokens are marked; the rest is masked. Point at one for its log-probability."));
  const text = segment.pieces
    ? html("pre", {}, segment.pieces.map((piece) => drawPiece(piece, episode)))
    : segment.messages.map(drawMessage);
  return html("div", { class: trained ? "trained" : "untrained" }, html("h4", {}, which, counts), mask, segment.pieces && legend, text);
}

function drawEpisode(episode) {
  const transcript = episode.transcript;
  const facts = [
    `${FIRST_COLUMN} ${episode[FIRST_COLUMN]}`,
    episode.reward === null ? "no reward" : `reward ${figure(episode.reward)}`,
    episode.advantage !== null && `advantage ${figure(episode.advantage)}`,
    episode.outcome,
    episode.fate,
    transcript && transcript.blame !== "none" && `blame: ${transcript.blame}`,
    transcript && `${figure(transcript.seconds)} s`,
    transcript?.image,
  ];
  const head = [
    html("h3", {}, visible(`${episode.episode_id} · ${episode.task_id}`)),
    html("p", { class: "quiet" }, facts.filter(Boolean).join(" · ")),
  ];
  if (!transcript) return [head, html("p", { class: "note" }, "Its transcript is not on this page. To see it: ", commandFor(episode))];
  const block = (title, text) => text && [html("h4", {}, title), html("pre", {}, visible(text))];
  return [
    head,
    drawAmounts("The reward's parts", "reward-parts", transcript.reward_parts ?? []),
    drawAmounts("Rewards for single replies", "turn-rewards", byReply(transcript.turn_rewards)),
    drawAmounts("Advantages of single replies", "turn-advantages", byReply(transcript.turn_advantages)),
    block("How it ended", transcript.detail),
    transcript.segments.map((segment, index) => drawSegment(segment, index, episode)),
    !transcript.segments.length && html("p", { class: "quiet" }, "No token of it was kept."),
    block("The grader's output", transcript.grader_output),
  ];
}

/** A task's whole id finds only that task, though it may be the start of others. */
function matches(episode, { [FIRST_COLUMN]: first, task, low, high, outcome, fate, readable }, isWholeId) {
  const sought = task.value.trim().toLowerCase();
  return (
    (!first.value || String(episode[FIRST_COLUMN]) === first.value) &&
    (isWholeId ? episode.task_id === task.value : episode.task_id.toLowerCase().includes(sought) || episode.episode_id === sought) &&
    (!low.value || (episode.reward !== null && episode.reward >= Number(low.value))) &&
    (!high.value || (episode.reward !== null && episode.reward <= Number(high.value))) &&
    (!outcome.value || episode.outcome === outcome.value) &&
    (!fate.value || episode.fate === fate.value) &&
    (!readable.checked || episode.transcript)
  );
}

function startBrowser(form) {
  const episodes = records(DATA.columns, DATA.episodes);
  const taskIds = new Set([...episodes.map((episode) => episode.task_id), ...DATA.tasks.map(([id]) => id)]);
  const [list, detail, count, earlier, later] = ["#list tbody", "#episode", "#count", "#earlier", "#later"].map((selector) =>
    document.querySelector(selector),
  );
  let [found, first, chosen] = [[], 0, null];

  function choose(episode) {
    chosen = episode;
    for (const [index, row] of [...list.children].entries()) row.classList.toggle("chosen", found[first + index] === chosen);
    show(detail, episode ? drawEpisode(episode) : html("p", { class: "quiet" }, "No episode matches."));
    detail.scrollTop = 0;
  }

  function drawRow(episode) {
    const cell = (kind, text) => html("td", { class: kind }, text);
    const row = html(
      "tr",
      { tabindex: 0, class: episode.transcript ? "" : "quiet" },
      [cell(FIRST_COLUMN === "step" ? "number" : "", episode[FIRST_COLUMN]), cell("name", visible(episode.task_id))],
      [cell("number", figure(episode.reward)), cell("number", figure(episode.advantage))],
      [cell("", episode.outcome), cell("", episode.fate)],
    );
    row.addEventListener("focus", () => choose(episode));
    row.addEventListener("keydown", (event) => {
      const next = { ArrowDown: row.nextSibling, ArrowUp: row.previousSibling }[event.key];
      if (!next) return;
      event.preventDefault();
      next.focus();
    });
    return row;
  }

  function turnTo(start) {
    first = start;
    const page = found.slice(first, first + PAGE);
    show(list, page.map(drawRow));
    showPlace({ earlier, count, later }, first, PAGE, found.length);
    choose(page.includes(chosen) ? chosen : page[0]);
  }

  function filter() {
    const isWholeId = taskIds.has(form.elements.task.value);
    found = episodes.filter((episode) => matches(episode, form.elements, isWholeId));
    turnTo(0);
  }

  function sortBy(button) {
    sortByHeading(episodes, button, button.dataset.sort);
    filter();
  }

  for (const name of [FIRST_COLUMN, "outcome", "fate"]) {
    const values = [...new Set(episodes.map((episode) => episode[name]))];
    show(form.elements[name], html("option", { value: "" }, "any"), values.map((value) => html("option", {}, value)));
  }
  form.elements.readable.checked = episodes.some((episode) => episode.transcript);
  form.elements.readable.parentElement.hidden = episodes.every((episode) => episode.transcript);
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  earlier.addEventListener("click", () => turnTo(first - PAGE));
  later.addEventListener("click", () => turnTo(first + PAGE));
  for (const button of document.querySelectorAll("[data-sort]")) button.addEventListener("click", () => sortBy(button));
  // The latest trained episodes come first.
  episodes.sort((a, b) => (b.fate === "trained") - (a.fate === "trained"));
  if (FIRST_COLUMN === "step") return sortBy(document.querySelector("[data-sort=step]"));
  episodes.reverse();
  filter();
}

if (DATA.episodes.length) startBrowser(document.getElementById("filters"));
