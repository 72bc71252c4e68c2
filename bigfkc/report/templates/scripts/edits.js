// Renaming, merging and dropping on the cards. The page changes no result: it builds the command that does.
const edits = { names: new Map(), partners: new Map(), dropped: new Set() };
const fittedNames = data.levels[data.fitted]?.names ?? [];

// A POSIX shell takes everything between single quotes as text.
const quoteForShell = (text) => (/^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// Return this cluster and all that will be merged with it, in ascending order.
function findGroup(cluster) {
  const group = new Set([cluster]);
  for (const member of group) {
    for (const pair of edits.partners) if (pair.includes(member)) pair.forEach((each) => group.add(each));
  }
  return [...group].sort((a, b) => a - b);
}

// A group has one name, which is the last that any of its members was given.
const getGroupName = (group) => [...edits.names].findLast(([cluster]) => group.includes(cluster))?.[1];

function buildEditFlags() {
  const touched = [...edits.partners.keys(), ...edits.names.keys()].filter((cluster) => !edits.dropped.has(cluster));
  const groups = [...new Map(touched.map(findGroup).map((group) => [group[0], group])).values()].sort((a, b) => a[0] - b[0]);
  return [
    ...groups.filter((group) => group.length > 1).map((group) => `--merge ${group.join(",")}`),
    ...[...edits.dropped].sort((a, b) => a - b).map((cluster) => `--drop ${cluster}`),
    ...groups.filter(getGroupName).map((group) => `--name ${quoteForShell(`${group[0]}=${getGroupName(group)}`)}`),
  ];
}

function describeEdits(cluster) {
  if (edits.dropped.has(cluster)) return "To be dropped.";
  const group = findGroup(cluster), others = group.filter((each) => each !== cluster), name = getGroupName(group);
  const changes = [others.length && `merged with ${others.join(", ")}`, name && `named “${name}”`].filter(Boolean);
  return changes.length ? `To be ${changes.join(" and ")}.` : "";
}

function showEdits() {
  const flags = buildEditFlags(), output = data.result.replace(/(\.zarr)?\/*$/, "-edited.zarr");
  query("#edits").hidden = !flags.length;
  query("#command").textContent = ["bigfkc edit", quoteForShell(data.result), quoteForShell(output), ...flags].join(" ");
  query("#copied").textContent = "";
  for (const button of queryAll("[data-act=drop]")) {
    const card = button.closest(".card"), isDropped = edits.dropped.has(getCluster(card)), text = describeEdits(getCluster(card));
    if (!text && !query(".pending", card)) continue;
    (query(".pending", card) ?? card.appendChild(createElement("p", { className: "pending" }))).textContent = text;
    card.classList.toggle("dropped", isDropped);
    button.textContent = isDropped ? "Keep" : "Drop";
    for (const other of queryAll("[data-act=rename], [data-act=merge]", card)) other.hidden = isDropped;
  }
}

function unmerge(cluster) {
  for (const pair of edits.partners) if (pair.includes(cluster)) edits.partners.delete(pair[0]);
}

// One field is open at a time, below the button that asked for it.
function openField(button, field) {
  query(".field")?.remove();
  field.className = "field";
  field.onkeydown = ({ key, isComposing }) => {
    if (isComposing || (key !== "Escape" && (key !== "Enter" || field.matches("select")))) return true;
    button.focus();
    field.remove();
    return false;
  };
  button.parentElement.after(field);
  field.focus();
}

const editActions = {
  rename(cluster, button) {
    const value = edits.names.get(cluster) ?? "";
    const field = createElement("input", { value, placeholder: fittedNames[cluster], ariaLabel: `New name of cluster ${cluster}` });
    field.oninput = () => {
      edits.names.delete(cluster);
      if (field.value.trim()) edits.names.set(cluster, field.value.trim());
      showEdits();
    };
    openField(button, field);
  },
  merge(cluster, button) {
    const field = createElement("select", { ariaLabel: `Merge cluster ${cluster} with` });
    const others = cardsByLevel[data.fitted].map(getCluster).filter((each) => each !== cluster && !edits.dropped.has(each));
    const options = others.sort((a, b) => a - b).map((each) => new Option(`${each}: ${fittedNames[each]}`, each));
    field.append(new Option("Merge with no other", ""), ...options);
    field.value = edits.partners.get(cluster) ?? findGroup(cluster).find((each) => each !== cluster) ?? "";
    field.onchange = () => {
      if (field.value) edits.partners.set(cluster, +field.value);
      else unmerge(cluster);
      showEdits();
    };
    openField(button, field);
  },
  drop(cluster) {
    query(".field")?.remove();
    if (!edits.dropped.delete(cluster)) edits.dropped.add(cluster);
    unmerge(cluster);
    showEdits();
  },
};

query("#undo").onclick = () => {
  query(".field")?.remove();
  for (const kind of Object.values(edits)) kind.clear();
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

