// A form of radio buttons and checkboxes. The value of a radio button is JSON.

export function readContent(form) {
  const content = {};
  for (const input of form.querySelectorAll("input")) {
    if (input.type === "checkbox") {
      content[input.name] ??= [];
      if (input.checked) content[input.name].push(input.value);
    } else {
      content[input.name] = input.checked ? JSON.parse(input.value) : (content[input.name] ?? null);
    }
  }
  return content;
}

export function writeContent(form, content) {
  for (const input of form.querySelectorAll("input")) {
    const value = content[input.name];
    input.checked = input.type === "checkbox" ? value.includes(input.value) : value === JSON.parse(input.value);
  }
}

/** A key selects the option with that `data-key`, in the focused group if it has one, and focuses the next scale. */
export function initializeForm(form) {
  document.addEventListener("keydown", (event) => {
    if (event.target.matches("textarea") || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
    const inputs = [...form.querySelectorAll("input")].filter((input) => input.dataset.key === event.key.toLowerCase());
    if (form.inert || !inputs.length) return;
    event.preventDefault();
    const isUnanswered = (input) => !form.elements[input.name].value;
    const input = inputs.find(({ name }) => name === event.target.name) ?? inputs.find(isUnanswered) ?? inputs[0];
    input.click();
    if (input.type === "checkbox") return;
    const nextInput = inputs[(inputs.indexOf(input) + 1) % inputs.length];
    const nextGroup = [...form.elements[nextInput.name]];
    (nextGroup.find(({ checked }) => checked) ?? nextGroup[0]).focus();
  });
}
