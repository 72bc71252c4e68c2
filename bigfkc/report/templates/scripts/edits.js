// Renaming, merging and dropping on the cards. The page changes no result: it builds the command that does.
const edits = { names: new Map(), partners: new Map(), dropped: new Set() };
const fittedNames = data.levels[data.fitted]?.names ?? [];

// For a POSIX shell, to which everything between single quotes is text.
const quoted = (text) => (/^[\w@%+:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// The ascending numbers of the clusters that will be one with this one.
function groupOf(cluster) {
  const group = new Set([cluster]);
  for (const member of group) {
    for (const pair of edits.partners) if (pair.includes(member)) pair.forEach((each) => group.add(each));
  }
  return [...group].sort((a, b) => a - b);
}

// A group has one name, which is the last that any of its members was given.
const givenName = (group) => [...edits.names].findLast(([cluster]) => group.includes(cluster))?.[1];

function editFlags() {
  const touched = [...edits.partners.keys(), ...edits.names.keys()].filter((cluster) => !edits.dropped.has(cluster));
  const groups = [...new Map(touched.map(groupOf).map((group) => [group[0], group])).values()].sort((a, b) => a[0] - b[0]);
  return [
    ...groups.filter((group) => group.length > 1).map((group) => `--merge ${group.join(",")}`),
    ...[...edits.dropped].sort((a, b) => a - b).map((cluster) => `--drop ${cluster}`),
    ...groups.filter(givenName).map((group) => `--name ${quoted(`${group[0]}=${givenName(group)}`)}`),
  ];
}

function pendingText(cluster) {
  if (edits.dropped.has(cluster)) return "To be dropped.";
  const group = groupOf(cluster), others = group.filter((each) => each !== cluster), name = givenName(group);
  const changes = [others.length && `merged with ${others.join(", ")}`, name && `named “${name}”`].filter(Boolean);
  return changes.length ? `To be ${changes.join(" and ")}.` : "";
}

function showEdits() {
  const flags = editFlags(), output = data.result.replace(/(\.zarr)?\/*$/, "-edited.zarr");
  one("#edits").hidden = !flags.length;
  one("#command").textContent = ["bigfkc edit", quoted(data.result), quoted(output), ...flags].join(" ");
  one("#copied").textContent = "";
  for (const button of all("[data-act=drop]")) {
    const card = button.closest(".card"), isDropped = edits.dropped.has(numberOf(card)), text = pendingText(numberOf(card));
    if (!text && !one(".pending", card)) continue;
    (one(".pending", card) ?? card.appendChild(make("p", { className: "pending" }))).textContent = text;
    card.classList.toggle("dropped", isDropped);
    button.textContent = isDropped ? "Keep" : "Drop";
    for (const other of all("[data-act=rename], [data-act=merge]", card)) other.hidden = isDropped;
  }
}

function unmerge(cluster) {
  for (const pair of edits.partners) if (pair.includes(cluster)) edits.partners.delete(pair[0]);
}

// One field is open at a time, below the button that asked for it.
function openField(button, field) {
  one(".field")?.remove();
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
    const field = make("input", { value, placeholder: fittedNames[cluster], ariaLabel: `New name of cluster ${cluster}` });
    field.oninput = () => {
      edits.names.delete(cluster);
      if (field.value.trim()) edits.names.set(cluster, field.value.trim());
      showEdits();
    };
    openField(button, field);
  },
  merge(cluster, button) {
    const field = make("select", { ariaLabel: `Merge cluster ${cluster} with` });
    const others = cardsByLevel[data.fitted].map(numberOf).filter((each) => each !== cluster && !edits.dropped.has(each));
    const options = others.sort((a, b) => a - b).map((each) => new Option(`${each}: ${fittedNames[each]}`, each));
    field.append(new Option("Merge with no other", ""), ...options);
    field.value = edits.partners.get(cluster) ?? groupOf(cluster).find((each) => each !== cluster) ?? "";
    field.onchange = () => {
      if (field.value) edits.partners.set(cluster, +field.value);
      else unmerge(cluster);
      showEdits();
    };
    openField(button, field);
  },
  drop(cluster) {
    one(".field")?.remove();
    if (!edits.dropped.delete(cluster)) edits.dropped.add(cluster);
    unmerge(cluster);
    showEdits();
  },
};

one("#undo").onclick = () => {
  one(".field")?.remove();
  for (const kind of Object.values(edits)) kind.clear();
  showEdits();
};
one("#copy").onclick = async () => {
  try {
    await navigator.clipboard.writeText(one("#command").textContent);
    one("#copied").textContent = "Copied.";
  } catch {
    getSelection().selectAllChildren(one("#command"));
    one("#copied").textContent = document.execCommand("copy") ? "Copied." : "It is selected: copy it from there.";
  }
};

