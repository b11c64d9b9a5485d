// Play, pause and step for the collective player. Python has drawn every frame already.

const MILLISECONDS_FOR_A_HOP = 1900;

function framesOf(player) {
  const frames = [...player.querySelectorAll("figure")];
  return { frames, shown: frames.findIndex((frame) => !frame.hidden) };
}

function showFrame(player, index) {
  const { frames } = framesOf(player);
  const chosen = Math.max(0, Math.min(index, frames.length - 1));
  frames.forEach((frame, number) => (frame.hidden = number !== chosen));
  return chosen < frames.length - 1;
}

function setPlaying(player, playing) {
  clearInterval(player.timer);
  player.timer = null;
  player.querySelector("[data-play=toggle]").textContent = playing ? "Pause" : "Play";
  if (!playing) return;
  const advance = () => {
    const more = player.isConnected && showFrame(player, framesOf(player).shown + 1);
    if (!more) setPlaying(player, false);
  };
  const { frames, shown } = framesOf(player);
  player.timer = setInterval(advance, MILLISECONDS_FOR_A_HOP);
  if (shown === frames.length - 1) showFrame(player, 0);
  else advance();
}

function operatePlayer({ target }) {
  const control = target.closest("[data-play]");
  if (!control) return;
  const player = control.closest(".hpx-player");
  const step = Number(control.dataset.play);
  setPlaying(player, !step && !player.timer);
  if (step) showFrame(player, framesOf(player).shown + step);
}

afterPaint((root) => root.addEventListener("click", operatePlayer));
