// Turns clicks, keys and typing on elements with `data-do` into calls of `act`.

const FIELDS = "input, select, textarea";
const MOST_UPLOADED_BYTES = 1 << 25;

function valueOf(control) {
  return control.type === "checkbox" ? control.checked : control.value;
}

function listenToControls(root, act) {
  const trigger = (control, more, buffers) => act(control, control.dataset.do, more, buffers);
  const menus = () => root.querySelectorAll(".hpx-menu[open]");
  const closeMenus = (except) => menus().forEach((menu) => (menu.open = menu.contains(except)));

  root.addEventListener("click", ({ target }) => {
    if (target.matches("[data-copy]")) return copyReport(target);
    const control = target.closest("[data-do]");
    if (!control || control.matches(`form, ${FIELDS}`)) return;
    if (control.matches(".hpx-line") && !getSelection().isCollapsed) return;
    const menu = control.closest(".hpx-menu");
    if (menu) {
      menu.open = false;
      menu.querySelector("summary").focus();
    }
    trigger(control);
  });

  root.addEventListener("input", ({ target }) => {
    target.typing = true;
    if ("live" in target.dataset) trigger(target, { value: valueOf(target) });
  });

  root.addEventListener("change", async ({ target }) => {
    if (target.dataset.draft) return act(target, target.dataset.draft, { value: target.value });
    if (!target.dataset.do || "live" in target.dataset) return;
    if (target.type !== "file") {
      target.typing = false;
      return trigger(target, { value: valueOf(target) });
    }
    const [file] = target.files;
    if (!file) return;
    const content = await file.slice(0, MOST_UPLOADED_BYTES).arrayBuffer();
    target.value = "";
    trigger(target, { value: file.name }, [content]);
  });

  root.addEventListener("submit", (event) => {
    event.preventDefault();
    const named = [...event.target.elements].filter((control) => control.name);
    named.forEach((control) => (control.typing = false));
    trigger(event.target, Object.fromEntries(named.map((one) => [one.name, valueOf(one)])));
  });

  root.addEventListener("keydown", (event) => {
    const { target, key } = event;
    const command = event.ctrlKey || event.metaKey;
    const letter = command && !target.matches("input, textarea") && key.toLowerCase();
    if (letter === "z" || letter === "y") {
      event.preventDefault();
      act(target, JSON.stringify([letter === "y" || event.shiftKey ? "redo" : "undo", {}]));
    } else if (command || (event.shiftKey && key === "Enter")) {
      return; // Saving and running cells stay JupyterLab's.
    } else if (key === "Escape") {
      if (target.matches(FIELDS)) resetControl(target);
      if (root.querySelector(".hpx-problem[data-key=raised]")) act(target, '["dismiss", {}]');
      target.closest(".hpx-menu")?.querySelector("summary").focus();
      closeMenus(null);
    } else if ((key === "Enter" || key === " ") && target.matches("[data-do][tabindex]")) {
      if (!target.matches(`button, ${FIELDS}`)) {
        event.preventDefault();
        trigger(target);
      }
    } else if (key === "Enter" && target.dataset.enter) {
      event.preventDefault(); // Or the key would go on to the summary, and open the menu again.
      target.closest(".hpx-menu").querySelector("summary").focus();
      closeMenus(null);
      act(target, target.dataset.enter, { value: target.value });
    } else if (key.startsWith("Arrow")) {
      moveFocus(event);
    }
    event.stopPropagation();
  });

  // `toggle` does not bubble.
  root.addEventListener("toggle", ({ target }) => opened(root, target, closeMenus), true);
  // Outside a shadow root, `target` would be its host.
  const outside = (event) => closeMenus(event.composedPath()[0]);
  root.addEventListener("focusin", outside);
  document.addEventListener("pointerdown", outside);
  return () => document.removeEventListener("pointerdown", outside);
}

// A page that is not served securely has no clipboard, so the text is selected as well.
async function copyReport(button) {
  const report = button.closest(".hpx-problem").querySelector("pre");
  getSelection().selectAllChildren(report);
  try {
    await navigator.clipboard.writeText(report.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected: press Ctrl+C";
  }
}

// Arrow keys go through the tabs, the entries of a menu, and the lines of code.
function moveFocus(event) {
  const group = event.target.closest("[role=tablist], .hpx-popup, .hpx-listing");
  const [back, on] = group?.role === "tablist" ? ["Left", "Right"] : ["Up", "Down"];
  const step = { [`Arrow${back}`]: -1, [`Arrow${on}`]: 1 }[event.key];
  if (!group || !step || event.target.matches("select, textarea, [type=number]")) return;
  event.preventDefault();
  const stops = [...group.querySelectorAll("button:enabled, input, .hpx-line[data-do]")];
  const next = stops.at((stops.indexOf(event.target) + step) % stops.length);
  next?.focus();
  if (group.role === "tablist") next.click();
}

function opened(root, menu, closeMenus) {
  if (!menu.open || !menu.matches(".hpx-menu")) return;
  closeMenus(menu);
  const popup = menu.querySelector(".hpx-popup");
  const [frame, anchor] = [root, menu].map((element) => element.getBoundingClientRect());
  const left = Math.min(0, frame.right - 8 - anchor.left - popup.offsetWidth);
  menu.style.setProperty("--shift", `${left}px`);
  menu.style.setProperty("--room", `${Math.max(160, frame.bottom - anchor.bottom - 12)}px`);
  popup.querySelector("[data-live]")?.focus();
}
