(() => {
  "use strict";
  const BASE64 = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  // ColorBrewer's RdBu, as in the printed head map.
  const RAMP = [[33, 102, 172], [103, 169, 207], [247, 247, 247], [239, 138, 98], [178, 24, 43]];
  const LISTED_KEYS = 8;
  const NEGLIGIBLE = 0.0005;

  // One entry of an array packed by token_view.py.
  function codeAt({ bits, base64 }, index) {
    let code = 0;
    for (let bit = index * bits; bit < (index + 1) * bits; bit++) {
      const digit = BASE64.indexOf(base64[Math.floor(bit / 6)]);
      code = 2 * code + ((digit >> (5 - (bit % 6))) & 1);
    }
    return code;
  }

  function valueAt(array, index) {
    const code = codeAt(array, index);
    return code ? array.low + (code - 1) * array.step : NaN;
  }

  // Strings become text nodes, so that no token is ever read as markup.
  function make(tag, className, ...children) {
    const element = document.createElement(tag);
    element.className = className;
    element.append(...children);
    return element;
  }

  function visible(token) {
    const escape = (character) =>
      ({ "\n": "↵", "\t": "⇥" })[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;
    return token.replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, escape) || "∅";
  }

  const quoted = (token) => make("code", "", visible(token).replaceAll(" ", "␣"));

  function scoreText(score) {
    if (Number.isNaN(score)) return "no score";
    return score < 0.0101 ? "score 0.01 or less" : `score ${Number(score.toPrecision(score < 10 ? 2 : 3))}`;
  }

  // Colours a score on a log scale from 1 / reach to reach.
  function paint(element, score, reach) {
    const place = 2 + 2 * Math.max(-1, Math.min(1, Math.log(score) / Math.log(reach)));
    const below = Math.min(3, Math.floor(place));
    const blend = (start, channel) => start + (RAMP[below + 1][channel] - start) * (place - below);
    element.style.backgroundColor = Number.isNaN(place) ? "#ccc" : `rgb(${RAMP[below].map(blend)})`;
    element.style.color = Math.abs(place - 2) > 1.55 ? "#fff" : "#111";
  }

  function indexOfLargest(values) {
    return values.reduce((best, value, at) => (value > values[best] || Number.isNaN(values[best]) ? at : best), 0);
  }

  // The group is one tab stop; arrow keys move within it.
  function moveWithArrows(group, items, rowLength, select) {
    group.addEventListener("keydown", (event) => {
      const at = items.indexOf(event.target);
      const targets = {
        ArrowLeft: at - 1, ArrowRight: at + 1, ArrowUp: at - rowLength, ArrowDown: at + rowLength,
        Home: 0, End: items.length - 1,
      };
      if (at < 0 || !(event.key in targets)) return;
      event.preventDefault();
      event.stopPropagation();
      const next = targets[event.key];
      if (!items[next]) return;
      select(next);
      items[next].focus();
    });
  }

  function onItem(group, type, items, act) {
    group.addEventListener(type, (event) => {
      const at = items.indexOf(event.target);
      if (at >= 0) act(at);
    });
  }

  function drawMap(map, layers, scores, names, reach) {
    const width = scores.length / layers.length;
    const cell = Math.max(8, Math.min(24, Math.floor(340 / width), Math.floor(460 / layers.length)));
    const tick = (text, at) => make("span", "", at % Math.ceil(14 / cell) ? "" : text);
    map.style.setProperty("--cell", `${cell}px`);
    map.style.gridTemplateColumns = `20px repeat(${width}, ${cell}px)`;
    map.append(make("span", ""), ...Array.from({ length: width }, (_, head) => tick(head, head)));
    return scores.map((score, at) => {
      if (at % width === 0) map.append(tick(layers[at / width], at / width));
      const button = map.appendChild(make("button", ""));
      button.title = `${names[at]}: ${scoreText(score)}`;
      button.tabIndex = -1;
      paint(button, score, reach);
      return button;
    });
  }

  function drawText(text, tokens, unseen) {
    const spans = tokens.map((token) => {
      const span = text.appendChild(make("span", "af-token", visible(token)));
      span.tabIndex = -1;
      if (token.endsWith("\n")) text.append(make("br", ""));
      return span;
    });
    for (const at of unseen) spans[at].classList.add("af-unseen");
    return spans;
  }

  function drawLegend(find, reach) {
    find(".af-ramp").style.background = `linear-gradient(to right, ${RAMP.map((rgb) => `rgb(${rgb})`)})`;
    const root = Math.sqrt(reach);
    const ticks = [`≤1/${reach}`, `1/${root}`, "1", `${root}`, `≥${reach}`];
    find(".af-ramp-ticks").append(...ticks.map((tick) => make("span", "", tick)));
  }

  function attentionRow(name, position, { expected, actual }) {
    const cell = (weight, kind) => {
      const bar = make("span", `af-bar ${kind}`);
      bar.style.width = `${75 * weight}%`;
      return make("td", "", bar, weight.toFixed(2));
    };
    return make("tr", "", make("td", "", name), make("td", "", position),
      cell(expected, "af-expected"), cell(actual, "af-actual"));
  }

  function keysOf(data, query) {
    const first = query * data.keysPerToken;
    const size = (key) => Math.max(key.actual, key.expected);
    return Array.from({ length: data.keysPerToken }, (_, rank) => ({
      position: codeAt(data.keys, first + rank),
      actual: valueAt(data.rootActual, first + rank) ** 2,
      expected: valueAt(data.rootExpected, first + rank) ** 2,
    }))
      .filter((key) => size(key) > NEGLIGIBLE && key.position < data.tokens.length)
      .sort((a, b) => size(b) - size(a));
  }

  function attentionRows(tokens, keys) {
    const listed = keys.slice(0, LISTED_KEYS);
    const rest = (kind) => Math.max(0, listed.reduce((left, key) => left - key[kind], 1));
    const others = { expected: rest("expected"), actual: rest("actual") };
    const rows = listed.map((key) => attentionRow(quoted(tokens[key.position]), key.position, key));
    if (Math.max(others.expected, others.actual) >= 0.01) rows.push(attentionRow("all others", "", others));
    return rows;
  }

  function splitText(routing) {
    if (Number.isNaN(routing)) return "";
    if (Math.abs(routing - 0.5) > 0.999) return ` The two terms largely cancel; ${routing > 0.5 ? "routing is" : "values are"} the larger.`;
    const percent = Math.round(100 * routing);
    return ` Unusual routing is ${percent}% of it, contextualised values ${100 - percent}%.`;
  }

  function start(root) {
    const find = (selector) => root.querySelector(selector);
    const data = JSON.parse(find("script").textContent);
    const headScores = data.headScores.map((score) => score ?? NaN);
    const width = headScores.length / data.layers.length;
    const names = headScores.map((_, at) => `Head ${data.layers[Math.floor(at / width)]}.${at % width}`);
    let head = indexOfLargest(headScores);
    let [token, held, scores, marked] = [0, false, [], []];
    // Squares make round legend ticks; the margin is for tokens, which spread more than heads.
    const reach = [3, 4, 6, 10, 30].map((side) => side ** 2).find((top) => top >= 2 * headScores[head]) ?? 900;
    const [map, text] = [find(".af-map"), find(".af-text")];
    const buttons = drawMap(map, data.layers, headScores, names, reach);
    const spans = drawText(text, data.tokens, data.unseen);
    drawLegend(find, reach);

    function selectToken(next) {
      spans[token].classList.remove("af-query", "af-held");
      spans[token].tabIndex = -1;
      token = next;
      spans[token].classList.add("af-query");
      spans[token].classList.toggle("af-held", held);
      spans[token].tabIndex = 0;

      const query = head * spans.length + token;
      const keys = keysOf(data, query);
      for (const span of marked) span.classList.remove("af-key");
      marked = keys.map((key) => {
        const span = spans[key.position];
        span.classList.add("af-key");
        span.style.setProperty("--expected-width", `${100 * key.expected}%`);
        span.style.setProperty("--actual-width", `${100 * key.actual}%`);
        return span;
      });
      const split = Number.isNaN(scores[token]) ? "" : splitText(valueAt(data.routing, query));
      const unseen = data.unseen.includes(token) ? " The fit never saw this token." : "";
      find(".af-summary").replaceChildren(
        quoted(data.tokens[token]), ` at position ${token}: ${scoreText(scores[token])}.${split}${unseen}`);
      find("tbody").replaceChildren(...attentionRows(data.tokens, keys));
    }

    function selectHead(next) {
      Object.assign(buttons[head], { tabIndex: -1, ariaPressed: "false" });
      head = next;
      Object.assign(buttons[head], { tabIndex: 0, ariaPressed: "true" });
      find(".af-head-name").textContent = buttons[head].title;
      scores = spans.map((_, at) => Math.exp(valueAt(data.logScores, head * spans.length + at)));
      spans.forEach((span, at) => paint(span, scores[at], reach));
      selectToken(token);
    }

    onItem(map, "click", buttons, selectHead);
    onItem(text, "mouseover", spans, (at) => held || selectToken(at));
    onItem(text, "click", spans, (at) => {
      held = !held || at !== token;
      selectToken(at);
    });
    moveWithArrows(map, buttons, width, selectHead);
    moveWithArrows(text, spans, 10, selectToken);
    selectHead(head);
    selectToken(indexOfLargest(scores));
    text.scrollTop = spans[token].offsetTop - text.clientHeight / 2;
  }

  // A notebook does not tell a script which output it belongs to, so start every view that waits.
  for (const root of document.querySelectorAll(".attnfield-view:not([data-started])")) {
    root.dataset.started = "";
    start(root);
  }
})();
