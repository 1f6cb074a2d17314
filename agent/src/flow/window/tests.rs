use proptest::{collection::vec, prelude::*};

use super::*;

/// One end, the bytes on their way from it, and what a plain pipe would have carried.
struct End {
    window: Window,
    in_flight: Vec<u8>,
    wrote: Vec<u8>,
    read: Vec<u8>,
    saw_end: bool,
}

impl End {
    fn new() -> Self {
        let mut window = Window::new();
        window.attach(0, Duration::from_millis(100)).unwrap();
        Self { window, in_flight: Vec::new(), wrote: Vec::new(), read: Vec::new(), saw_end: false }
    }

    fn write(&mut self, length: usize, scarce: bool) {
        let length = length.min(self.window.credit(scarce));
        let data: Vec<u8> = (self.wrote.len()..).take(length).map(|at| (at % 251) as u8).collect();
        self.wrote.extend(&data);
        match length {
            0 => {}
            _ if length.is_multiple_of(2) => self.window.write(data.into()),
            _ => assert_eq!(self.window.write_copy(&[IoSlice::new(&data), IoSlice::new(b"extra")], length), length),
        }
    }

    fn deliver(&mut self, to: &mut End, length: usize) {
        while let Some(chunk) = self.window.outgoing().and_then(VecDeque::pop_front) {
            self.in_flight.extend_from_slice(&chunk);
        }
        let rest = self.in_flight.split_off(length.min(self.in_flight.len()));
        assert_eq!(to.window.receive(std::mem::replace(&mut self.in_flight, rest).into()), Ok(None));
    }

    fn read(&mut self, mut length: usize, now: Instant) {
        while let chunk @ [_, ..] = &self.window.inbound().chunk()[..length.min(self.window.inbound().chunk().len())] {
            self.read.extend_from_slice(chunk);
            length -= chunk.len();
            self.window.consume(chunk.len(), false, || now);
        }
        self.saw_end |= self.window.consume_end();
    }
}

fn cut(a: &mut End, b: &mut End) {
    let (a_has, b_has) = (a.window.detach(), b.window.detach());
    for (end, far_has) in [(a, b_has), (b, a_has)] {
        end.in_flight.clear();
        end.window.attach(far_has, Duration::from_millis(100)).unwrap();
    }
}

fn settle(a: &mut End, b: &mut End, now: Instant) {
    for _ in 0..3 {
        a.deliver(b, usize::MAX);
        b.read(usize::MAX, now);
        b.deliver(a, usize::MAX);
        a.read(usize::MAX, now);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_flow_that_keeps_losing_its_path_carries_what_a_pipe_would(
        history in vec((any::<bool>(), 0..32u8, prop_oneof![0..24usize, 0..6000usize, 0..200_000usize]), 0..80),
    ) {
        let (now, mut a, mut b) = (Instant::now(), End::new(), End::new());
        for (first, action, length) in history {
            let (near, far) = if first { (&mut a, &mut b) } else { (&mut b, &mut a) };
            match action {
                0 => near.window.end(),
                1..4 => cut(near, far),
                4..14 => near.write(length, action == 4),
                14..25 => near.deliver(far, length),
                _ => near.read(length, now),
            }
            prop_assert!(!near.saw_end || far.window.has_ended() && near.read.len() == far.wrote.len());
        }
        settle(&mut a, &mut b, now);
        prop_assert!([&a, &b].iter().all(|end| end.window.has_ended() || end.window.credit(true) > 0), "stuck");
        a.window.end();
        b.window.end();
        settle(&mut a, &mut b, now);
        prop_assert!(a.read == b.wrote && b.read == a.wrote && a.window.is_complete() && b.window.is_complete());
    }

    #[test]
    fn no_bytes_from_the_path_cause_a_panic(chunks in vec(vec(prop_oneof![Just(0u8), 0..5u8, Just(12), any::<u8>()], 0..24), 0..8)) {
        let mut end = End::new();
        end.write(100, false);
        let broke = chunks.into_iter().any(|chunk| end.window.receive(chunk.into()).is_err());
        prop_assert!(broke || end.window.credit(false) <= MAX_WINDOW);
    }
}

/// The credit after 20 rounds in which the sender fills the window and the reader takes `pause` to empty it.
fn window_after(pause: Duration) -> usize {
    let (mut now, mut a, mut b) = (Instant::now(), End::new(), End::new());
    for _ in 0..20 {
        a.write(1 << 20, false);
        now += pause;
        settle(&mut a, &mut b, now);
    }
    a.window.credit(false)
}

#[test]
fn the_window_grows_only_for_a_reader_that_keeps_up() {
    assert!(window_after(Duration::from_millis(100)) >= 4 << 20);
    assert_eq!(window_after(Duration::from_secs(1)), FIRST_WINDOW);
}

#[test]
fn data_beyond_the_window_is_a_violation() {
    let mut record = Vec::new();
    record::put_data_header(&mut record, FIRST_WINDOW + 1);
    record.resize(record.len() + FIRST_WINDOW + 1, 0);
    assert_eq!(End::new().window.receive(record.into()), Err(Violation("data beyond the window")));
}
