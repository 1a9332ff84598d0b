// Draws the whole figure afresh whenever it, the column's width or the page's theme changes.

const library = (globalThis.workbenchPlotly ??= Promise.withResolvers()).promise;
const LIGHT = { "--jp-ui-font-color1": "#222", "--jp-border-color2": "#e0e0e0", "--jp-layout-color1": "#fff" };
// plotly's usual buttons include one that uploads the figure.
const CONFIG = { displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]] };
const LETTER = 7.4; // pixels, in a title
const LINE = 18;

function themed(text, element) {
  const style = getComputedStyle(element);
  return text.replace(/"var\((--[\w-]+)\)"/g, (_, name) =>
    JSON.stringify(style.getPropertyValue(name).trim() || LIGHT[name] || "#888"),
  );
}

function fitted(layout, width) {
  const longest = Math.max(20, Math.floor((width - 20) / LETTER));
  const lines = layout.title?.text?.match(new RegExp(`\\S.{0,${longest}}(?=\\s|$)|\\S+`, "g")) ?? [];
  if (lines.length > 1) {
    layout.title = { ...layout.title, text: lines.join("<br>"), pad: { t: LINE } };
    layout.margin = { ...layout.margin, t: (layout.margin?.t ?? 40) + LINE * (lines.length - 1) };
  }
  return { ...layout, width };
}

async function render({ model, el }) {
  const spec = await model.widget_manager.get_model(model.get("spec").replace("IPY_MODEL_", ""));
  const [message, plot] = [document.createElement("div"), document.createElement("div")];
  message.className = "wb-empty";
  message.style.cssText = "padding: 32px 16px; margin: 4px 2px; text-align: center; color: var(--jp-ui-font-color1);";
  message.style.cssText += "border: 1px dashed var(--jp-border-color1, #aaa)";
  el.style.cssText += "width: 100%; overflow: hidden; contain: inline-size; flex: none";
  el.append(message, plot);

  let drawn = "";
  let queue = Promise.resolve();

  async function draw() {
    const [text, width] = [themed(spec.get("value"), el), el.clientWidth];
    if (!width || drawn === width + text) return;
    const { data, layout, empty } = JSON.parse(text);
    message.textContent = empty ?? "";
    message.style.display = empty ? "" : "none";
    plot.style.height = data ? `${layout.height}px` : "0";
    if (data) {
      // Not `react`, which keeps traces of the figure before: labels that were once blank never come back.
      await (await library).newPlot(plot, data, fitted(layout, width), structuredClone(CONFIG));
      plot.on("plotly_click", ({ points: [{ x, y, customdata, data }] }) =>
        model.send({ event: "click", point: { x, y, customdata, trace: data.name } }),
      );
    } else if (plot.data) {
      (await library).purge(plot);
    }
    drawn = width + text;
  }

  // In turn: plotly loses parts of a figure that is changed while it is being drawn.
  const redraw = () => (queue = queue.then(draw).catch(console.error));
  const [sizes, themes] = [new ResizeObserver(redraw), new MutationObserver(redraw)];
  sizes.observe(el);
  themes.observe(document.body, { attributeFilter: ["data-jp-theme-name", "data-vscode-theme-name"] });
  document.addEventListener("load", redraw, true); // a theme's style sheet comes after its name
  spec.on("change:value", redraw);
  model.send({ event: "shown" });

  return () => {
    sizes.disconnect();
    themes.disconnect();
    document.removeEventListener("load", redraw, true);
    spec.off("change:value", redraw);
    queue.then(async () => plot.data && (await library).purge(plot));
  };
}

export default { render };
