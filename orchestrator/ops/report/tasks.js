// The list of tasks. Only one page of it is ever drawn, so its length does not matter.

const TASKS_A_PAGE = 15;

function percent(rate) {
  return rate === null ? "–" : `${Math.round(100 * rate)}%`;
}

function showEpisodesOf(task) {
  const form = document.getElementById("filters");
  form.reset();
  form.elements.task.value = task.id;
  form.dispatchEvent(new Event("input"));
}

function drawTask(task) {
  const number = (text) => html("td", { class: "number" }, text);
  const isLinked = task.episodes > 0 && DATA.episodes.length > 0;
  const name = html(isLinked ? "a" : "span", isLinked ? { href: "#episodes" } : {}, visible(task.id));
  if (isLinked) name.addEventListener("click", () => showEpisodesOf(task));
  return html(
    "tr",
    {},
    html("td", { class: "name" }, name),
    html("td", { class: `state ${task.state}` }, html("i"), task.state.replaceAll("_", " ")),
    number([percent(task.rate), task.graded > 0 && html("span", { class: "quiet" }, ` (${task.passed} of ${task.graded})`)]),
    [percent(task.first_rate), figure(task.mean_reward), figure(task.episodes)].map(number),
    !DATA.columns.includes("client") && number(figure(task.last_step)),
  );
}

function startTasks(section) {
  const tasks = records(DATA.task_columns, DATA.tasks);
  for (const task of tasks) task.rate = task.graded ? task.passed / task.graded : null;
  const fields = section.querySelector("form").elements;
  const [earlier, count, later] = section.querySelector(".pager").children;
  let found = [];
  let first = 0;

  function turnTo(start) {
    first = start;
    show(section.querySelector("tbody"), found.slice(first, first + TASKS_A_PAGE).map(drawTask));
    showPlace({ earlier, count, later }, first, TASKS_A_PAGE, found.length);
  }

  function filter() {
    const sought = fields.id.value.trim().toLowerCase();
    const state = fields.state.value;
    found = tasks.filter((task) => (!state || task.state === state) && task.id.toLowerCase().includes(sought));
    turnTo(0);
  }

  function sortBy(button) {
    sortByHeading(tasks, button, button.dataset.order);
    filter();
  }

  for (const part of section.querySelectorAll(".shares > *")) part.style.flexGrow = part.dataset.count;
  section.querySelector("form").addEventListener("input", filter);
  section.querySelector("form").addEventListener("submit", (event) => event.preventDefault());
  earlier.addEventListener("click", () => turnTo(first - TASKS_A_PAGE));
  later.addEventListener("click", () => turnTo(first + TASKS_A_PAGE));
  for (const button of section.querySelectorAll("[data-order]")) button.addEventListener("click", () => sortBy(button));
  sortBy(section.querySelector("[data-order=episodes]"));
}

if (DATA.tasks.length) startTasks(document.getElementById("tasks"));
