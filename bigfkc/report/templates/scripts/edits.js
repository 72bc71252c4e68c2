// Renaming, merging and dropping on the cards. The page changes no result: it builds the command that does.
// `names` holds pairs of a cluster and its name, the latest last, and `merges` holds pairs of clusters.
const NO_EDITS = JSON.stringify({ names: [], merges: [], dropped: [] });
const STORAGE_KEY = `bigfkc edits ${data.model} ${data.result}`;
let edits = JSON.parse(useStorage((storage) => storage.getItem(STORAGE_KEY)) ?? NO_EDITS);
const fittedNames = data.levels[data.fitted]?.names ?? [];

// A POSIX shell takes everything between single quotes as text.
const quoteForShell = (text) => (/^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// The tab keeps the edits through a reload, unless the browser gives this page no storage.
function useStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}

const isDropped = (cluster) => edits.dropped.includes(cluster);
const sortNumbers = (numbers) => [...numbers].sort((a, b) => a - b);

// Return this cluster and all that will be merged with it, in ascending order. A dropped cluster is left out, but
// keeps its merges in case it is kept after all.
function findGroup(cluster) {
  const group = new Set([cluster]);
  for (const member of group) {
    for (const pair of edits.merges) if (pair.includes(member)) pair.forEach((each) => group.add(each));
  }
  return sortNumbers(group).filter((each) => !isDropped(each));
}

// A group has one name, which is the last that any of its members was given.
const getGroupName = (group) => edits.names.findLast(([cluster]) => group.includes(cluster))?.[1];

function buildEditFlags() {
  const touched = [...edits.merges.flat(), ...edits.names.map(([cluster]) => cluster)].filter((each) => !isDropped(each));
  const groups = [...new Map(touched.map(findGroup).map((group) => [group[0], group])).values()].sort((a, b) => a[0] - b[0]);
  return [
    ...groups.filter((group) => group.length > 1).map((group) => `--merge ${group.join(",")}`),
    ...sortNumbers(edits.dropped).map((cluster) => `--drop ${cluster}`),
    ...groups.filter(getGroupName).map((group) => `--name ${quoteForShell(`${group[0]}=${getGroupName(group)}`)}`),
  ];
}

// Other edits get another output, so the command neither fails on an earlier one nor overwrites it.
function nameOutput(flags) {
  let hash = 0x811c9dc5; // FNV-1a
  for (const character of data.model + flags) hash = Math.imul(hash ^ character.codePointAt(0), 0x01000193);
  return data.result.replace(/(-edited-[\da-f]{6})?(\.zarr)?\/*$/, `-edited-${(hash >>> 8).toString(16).padStart(6, "0")}.zarr`);
}

function describeEdits(cluster) {
  if (isDropped(cluster)) return "To be dropped.";
  const group = findGroup(cluster), others = group.filter((each) => each !== cluster), name = getGroupName(group);
  const changes = [others.length && `merged with ${others.join(", ")}`, name && `named “${name}”`].filter(Boolean);
  return changes.length ? `To be ${changes.join(" and ")}.` : "";
}

function showEdits() {
  useStorage((storage) => storage.setItem(STORAGE_KEY, JSON.stringify(edits)));
  const flags = buildEditFlags();
  query("#edits").hidden = !flags.length;
  query("#command").textContent = ["bigfkc edit", ...[data.result, nameOutput(flags)].map(quoteForShell), ...flags].join(" ");
  query("#copied").textContent = "";
  for (const button of queryAll("[data-act=drop]")) {
    const card = button.closest(".card"), cluster = getCluster(card), text = describeEdits(cluster);
    if (!text && !query(".pending", card)) continue;
    (query(".pending", card) ?? card.appendChild(createElement("p", { className: "pending" }))).textContent = text;
    card.classList.toggle("dropped", isDropped(cluster));
    button.textContent = isDropped(cluster) ? "Keep" : "Drop";
    for (const other of queryAll("[data-act=rename], [data-act=merge]", card)) other.hidden = isDropped(cluster);
  }
}

// One field is open at a time, below the button that asked for it. Each change of the field starts from the edits
// as they were when it opened, and Escape goes back to those.
function openField(button, field, applyValue) {
  const before = JSON.stringify(edits);
  const change = (apply) => {
    edits = JSON.parse(before);
    apply();
    showEdits();
  };
  query(".field")?.remove();
  field.className = "field";
  field.oninput = () => change(applyValue);
  field.onkeydown = ({ key, isComposing }) => {
    if (isComposing || (key !== "Escape" && (key !== "Enter" || field.matches("select")))) return true;
    if (key === "Escape") change(() => {});
    button.focus();
    field.remove();
    return false;
  };
  button.parentElement.after(field);
  field.focus();
}

const editActions = {
  rename(cluster, button) {
    const value = edits.names.find(([each]) => each === cluster)?.[1] ?? "";
    const field = createElement("input", { value, placeholder: fittedNames[cluster], ariaLabel: `New name of cluster ${cluster}` });
    openField(button, field, () => {
      edits.names = edits.names.filter(([each]) => each !== cluster);
      if (field.value.trim()) edits.names.push([cluster, field.value.trim()]);
    });
  },
  merge(cluster, button) {
    const group = findGroup(cluster);
    const field = createElement("select", { ariaLabel: `Merge cluster ${cluster} with` });
    const others = cardsByLevel[data.fitted].map(getCluster).filter((each) => !group.includes(each) && !isDropped(each));
    field.append(new Option(group.length > 1 ? "Also merge with…" : "Merge with…", ""));
    if (group.length > 1) field.append(new Option("Merge with no other", "none"));
    field.append(...sortNumbers(others).map((each) => new Option(`${each}: ${fittedNames[each]}`, each)));
    openField(button, field, () => {
      if (field.value === "none") {
        const [first, ...rest] = group.filter((each) => each !== cluster);
        edits.merges = [...edits.merges.filter((pair) => !pair.includes(cluster)), ...rest.map((each) => [first, each])];
      } else if (field.value) edits.merges.push([cluster, +field.value]);
    });
  },
  drop(cluster) {
    query(".field")?.remove();
    edits.dropped = isDropped(cluster) ? edits.dropped.filter((each) => each !== cluster) : [...edits.dropped, cluster];
    showEdits();
  },
};

showEdits();
query("#undo").onclick = () => {
  query(".field")?.remove();
  edits = JSON.parse(NO_EDITS);
  showEdits();
};
query("#copy").onclick = async () => {
  try {
    await navigator.clipboard.writeText(query("#command").textContent);
    query("#copied").textContent = "Copied.";
  } catch {
    getSelection().selectAllChildren(query("#command"));
    query("#copied").textContent = document.execCommand("copy") ? "Copied." : "It is selected: copy it from there.";
  }
};

