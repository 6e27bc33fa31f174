"use strict";

for (const button of document.querySelectorAll(".copyable button")) {
  const code = button.parentElement.querySelector("code");
  button.hidden = false;
  button.addEventListener("blur", () => { button.textContent = "Copy"; });
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Plain http and notebook frames have no clipboard API.
      getSelection().selectAllChildren(code);
      // A selection's own text may have other line ends than a patch needs.
      code.oncopy = (event) => {
        event.clipboardData.setData("text/plain", code.textContent);
        event.preventDefault();
      };
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
      code.oncopy = null;
    }
  });
}

// In a notebook's srcdoc frame, "#path" would resolve against the notebook's address and load that in the frame.
if (location.protocol === "about:") {
  for (const link of document.querySelectorAll('a[href^="#"]')) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      const section = document.querySelector(link.getAttribute("href"));
      section.scrollIntoView();
      section.focus({ preventScroll: true });
    });
  }
}
