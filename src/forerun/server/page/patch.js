// Brings elements up to date with the fewest changes, so that a selection in them survives.

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

function patchNode(present, wanted) {
  if (present.isEqualNode(wanted)) return true;
  if (present instanceof Text && wanted instanceof Text && wanted.data.startsWith(present.data)) {
    present.appendData(wanted.data.slice(present.length));
    return true;
  }
  if (present instanceof Element && present.cloneNode().isEqualNode(wanted.cloneNode())) {
    return patchChildren(present, wanted);
  }
  if (isSelected(present)) return false;
  present.replaceWith(wanted);
  return true;
}

/** Gives `parent` the children of `source`. Tells whether it could: a change that would drop selected text waits. */
export function patchChildren(parent, source) {
  const wanted = [...source.childNodes];
  for (const [place, node] of wanted.entries()) {
    const present = parent.childNodes[place];
    if (!present) parent.append(node);
    else if (!patchNode(present, node)) return false;
  }
  const surplus = [...parent.childNodes].slice(wanted.length);
  if (surplus.some(isSelected)) return false;
  for (const node of surplus) node.remove();
  return true;
}
