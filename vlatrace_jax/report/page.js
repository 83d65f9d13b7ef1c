// On a narrow screen the contents fold into a bar.
const contents = document.querySelector("nav details");
const narrow = matchMedia("screen and (max-width: 56rem)");
contents.open = !narrow.matches;
narrow.addEventListener("change", () => { contents.open = !narrow.matches; });

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  if (narrow.matches) contents.open = false;
  const target = document.getElementById(link.hash.slice(1));
  if (target?.matches("details")) target.open = true;
});

// Some browsers print no folded table, whatever the style sheet says.
let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details.table:not([open])")];
  for (const table of unfolded) table.open = true;
});
addEventListener("afterprint", () => {
  for (const table of unfolded) table.open = false;
});

// Points may be closer together than a finger is wide, so take the nearest.
const REACH_PIXELS = 24;
for (const plot of document.querySelectorAll(".plot:has(.point)")) {
  plot.addEventListener("click", (event) => {
    if (!event.detail) return;  // From the keyboard, or from the line below.
    const distance = (point) => {
      const box = point.getBoundingClientRect();
      return Math.hypot(
        box.x + box.width / 2 - event.clientX,
        box.y + box.height / 2 - event.clientY,
      );
    };
    const nearest = [...plot.querySelectorAll(".point")].reduce(
      (best, point) => (distance(point) < distance(best) ? point : best),
    );
    if (distance(nearest) > REACH_PIXELS) return;
    event.preventDefault();
    event.stopPropagation();
    nearest.focus();
    nearest.click();
  });
}
