// Handle clicks, keys and changes of the address, and then start the page.
function reveal(changes) {
  const section = frameCluster(changes)?.section ?? "#map";
  query(section)?.scrollIntoView();
  query(section === "#scene" ? "#labels canvas" : "#points canvas")?.focus({ preventScroll: true });
}

document.onclick = (event) => {
  const [link, button, part] = ['a[href^="#"]', "button", "[data-cluster]"].map((kind) => event.target.closest(kind));
  const { act, switch: switched } = button?.dataset ?? {};
  if (link) {
    event.preventDefault(); // Otherwise the section would replace the level in the address.
    Object.assign(query(link.hash), { tabIndex: -1 }).focus({ preventScroll: true, focusVisible: false });
    query(link.hash).scrollIntoView();
  } else if (switched) navigate({ level: +switched, chosen: null });
  else if (act === "show") reveal({ chosen: getCluster(part) });
  else if (act) editActions[act](getCluster(part), button);
  else if (part?.dataset.in) reveal({ level: +part.dataset.in, chosen: getCluster(part) });
  else if (part && !part.matches(".card")) frameCluster({ chosen: getCluster(part) === state.chosen ? null : getCluster(part) });
};

// A long list is one stop for the Tab key, and the arrows move inside it.
for (const list of queryAll("[data-arrows]")) {
  const buttons = queryAll("button", list);
  const makeStop = (stop) => buttons.forEach((button) => (button.tabIndex = button === stop ? 0 : -1));
  makeStop(buttons.find((button) => !button.dataset.switch));
  list.addEventListener("focusin", ({ target }) => makeStop(target));
  list.onkeydown = (event) => {
    if (!(event.key in ARROWS)) return;
    const [across, down] = ARROWS[event.key], here = event.target.getBoundingClientRect();
    const onward = down > 0 || across > 0, place = buttons.indexOf(event.target);
    const isBeside = (button) => {
      const there = button.getBoundingClientRect();
      return !button.dataset.switch && there.left !== here.left && there.top < here.bottom && there.bottom > here.top;
    };
    const rest = onward ? buttons.slice(place + 1) : buttons.slice(0, place).reverse();
    (across ? rest.find(isBeside) : rest[0])?.focus();
    event.preventDefault();
  };
}

function followAddress() {
  const requested = readAddress();
  if (requested.chosen === null) show(requested);
  else reveal(requested);
}

onhashchange = () => location.hash.includes("level=") && followAddress();
if (data.points) startMap(data.points);
if (data.pixels) startScene(data.pixels).then(followAddress);
followAddress();
