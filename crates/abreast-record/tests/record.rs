//! Writes records as a worker does, damages them, and reads them back.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use abreast_record::{
    Event, LOG_BYTES, Log, Module, Phase, ReadError, Record, Recorder, Span, Summary, Times,
    Treatment,
};
use tempfile::tempdir;

const PAUSE: Duration = Duration::from_millis(20);

fn span(step: u64, seconds: Times) -> Event {
    Event::Steps(Span {
        step,
        count: 1,
        samples: 64,
        rows: 32,
        collectives: 1,
        seconds,
        ..Span::default()
    })
}

fn computing(compute: f64) -> Times {
    Times { compute, ..Times::default() }
}

fn summary(folder: &Path) -> Summary {
    Summary::of(&Record::read(folder).unwrap()).unwrap()
}

#[test]
fn many_quick_steps_are_all_counted_in_few_lines() {
    let folder = tempdir().unwrap();
    let recorder = Recorder::new(folder.path(), 0, "cpu");
    for _ in 0..100_000 {
        recorder.trained_on(10, 4);
        recorder.step();
    }
    drop(recorder);

    let summary = summary(folder.path());
    assert_eq!((summary.steps, summary.samples), (100_000, 1_000_000));
    assert_eq!((summary.workers[0].step, summary.workers[0].share), (100_000, Some(0.4)));
    assert!(Record::read(folder.path()).unwrap().spans(0).count() < 600);
}

#[test]
fn the_inner_phase_gets_the_time_but_data_keeps_its_own() {
    let folder = tempdir().unwrap();
    let recorder = Recorder::new(folder.path(), 0, "cpu");
    let wait = || {
        sleep(PAUSE);
        recorder.waited(PAUSE);
    };
    recorder.spend(Phase::Model, || recorder.spend(Phase::Whole, || sleep(PAUSE)));
    recorder.spend(Phase::Exchange, wait);
    recorder.spend(Phase::Data, || recorder.spend(Phase::Exchange, wait));
    let mark = recorder.begin();
    recorder.spend(Phase::Exchange, wait);
    recorder.waited_for_data(mark, PAUSE / 4);
    recorder.step();

    let record = Record::read(folder.path()).unwrap();
    let (end, Span { seconds, .. }) = record.spans(0).next().unwrap();
    assert_eq!(seconds.slowest, 0.035);
    assert!(seconds.whole >= 0.02 && seconds.data >= 0.025, "{seconds:?}");
    assert!((seconds.total() - (end - record.workers[&0][1].time)).abs() < 1e-4, "{seconds:?}");
}

#[test]
fn a_long_run_stays_within_its_bound_and_keeps_its_totals() {
    let folder = tempdir().unwrap();
    let mut log = Log::open(folder.path(), Some(0)).unwrap();
    let path = folder.path().join("events-0.jsonl");
    for step in 1..=8_000 {
        log.write(span(step, computing(0.25))).unwrap();
        if step % 20 == 0 {
            log.write(Event::Note { message: format!("{step} {}", "é".repeat(9000)) }).unwrap();
        }
        let status = fs::metadata(&path).unwrap();
        assert!(status.len() <= LOG_BYTES && status.permissions().mode() & 0o077 == 0);
    }

    let record = Record::read(folder.path()).unwrap();
    let summary = Summary::of(&record).unwrap();
    assert_eq!((summary.steps, summary.samples_per_second, record.skipped), (8_000, 256.0, 0));
    assert!(record.spans(0).count() < 5_000 && record.spans(0).all(|(_, span)| span.count < 40));
    let says = |start| {
        let mut entries = record.happenings().into_iter();
        entries.any(|e| matches!(&e.event, Event::Note { message } if message.starts_with(start)))
    };
    assert_eq!(["20 ", "4000 ", "8000 "].map(says), [true, false, true]);
}

#[test]
fn a_log_cut_at_any_byte_reads_up_to_there_and_a_restart_adds_to_it() {
    let folder = tempdir().unwrap();
    let mut log = Log::open(folder.path(), Some(0)).unwrap();
    log.write(Event::Note { message: "größer".into() }).unwrap();
    log.write(span(1, computing(1.0))).unwrap();
    let path = folder.path().join("events-0.jsonl");
    let whole = fs::read(&path).unwrap();

    for length in 0..whole.len() - 1 {
        fs::write(&path, &whole[..length]).unwrap();
        let lines = whole[..=length].iter().filter(|&&byte| byte == b'\n').count();
        assert_eq!(Record::read(folder.path()).unwrap().workers[&0].len(), lines);
        Log::open(folder.path(), Some(0)).unwrap().write(span(2, computing(1.0))).unwrap();
        assert_eq!(summary(folder.path()).workers[0].step, 2);
    }
}

#[test]
fn unknown_events_and_fields_are_passed_over_but_a_newer_format_is_refused() {
    let folder = tempdir().unwrap();
    let write = |version: u32| {
        let lines = format!(
            r#"{{"event":"log","version":{version},"time":1}}
            {{"event":"comet","time":2}}
            {{"event":"steps","step":3,"count":3,"tail":true,"time":3}}"#
        );
        fs::write(folder.path().join("events-0.jsonl"), lines).unwrap();
        Record::read(folder.path())
    };
    let record = write(1).unwrap();
    assert_eq!((record.skipped, Summary::of(&record).unwrap().steps), (1, 3));
    assert!(matches!(write(2), Err(ReadError::Newer(_, 2))));
}

#[test]
fn a_recorder_that_cannot_write_does_nothing() {
    let folder = tempdir().unwrap();
    let recorder = Recorder::new(&folder.path().join("absent"), 0, "cpu");
    assert_eq!(recorder.spend(Phase::Data, || 7), 7);
    assert!(!recorder.step() && !recorder.is_on());
}

#[test]
fn a_huge_tree_loses_its_deepest_modules() {
    let folder = tempdir().unwrap();
    let module = |depth| Module {
        name: "block".into(),
        class: "Block".into(),
        depth,
        parameters: 1,
        treatment: Treatment::Split,
        seconds: 0.0,
        why: String::new(),
    };
    let blocks = (0..100).flat_map(|_| [1].into_iter().chain([2; 30]));
    let modules = [0].into_iter().chain(blocks).map(module).collect();
    Recorder::new(folder.path(), 0, "cpu").event(Event::Model { name: "Net".into(), modules });
    assert_eq!(Record::read(folder.path()).unwrap().models()[0].1.len(), 101);
}

#[test]
fn the_advice_follows_the_largest_loss() {
    let advise = |workers: &[Times]| {
        let folder = tempdir().unwrap();
        for (rank, &seconds) in workers.iter().enumerate() {
            Log::open(folder.path(), Some(rank)).unwrap().write(span(2, seconds)).unwrap();
        }
        let (record, summary) = (Record::read(folder.path()).unwrap(), summary(folder.path()));
        assert_eq!(summary.time.percents().iter().sum::<u32>(), 100);
        (summary.advice(&record).limit, summary.straggler)
    };
    let busy = computing(1.0);
    let waiting = Times { slowest: 0.5, ..computing(0.5) };
    assert_eq!(advise(&[Times { exchange: 0.05, ..busy }; 2]), ("compute", None));
    assert_eq!(advise(&[Times { exchange: 1.0, data: 0.5, ..busy }; 2]), ("exchange", None));
    assert_eq!(advise(&[Times { exchange: 1.0, data: 1.5, ..busy }; 3]), ("data", None));
    assert_eq!(advise(&[Times { whole: 1.0, saving: 0.4, ..busy }; 2]), ("whole", None));
    assert_eq!(advise(&[Times { saving: 0.4, ..busy }]), ("saving", None));
    assert_eq!(advise(&[waiting, busy, waiting]), ("slowest", Some(1)));
    assert_eq!(advise(&[waiting; 3]), ("slowest", None));
}

#[test]
fn more_devices_are_not_advised_for_a_step_too_short_to_split() {
    let advise = |workers: usize, seconds: f64| {
        let folder = tempdir().unwrap();
        for rank in 0..workers {
            Log::open(folder.path(), Some(rank))
                .unwrap()
                .write(span(2, computing(seconds)))
                .unwrap();
        }
        summary(folder.path()).advice(&Record::read(folder.path()).unwrap()).text
    };
    assert!(advise(2, 0.0023).contains("only 2.3 ms, too little to gain from splitting"));
    assert!(advise(3, 0.1).contains("more or faster devices"));
    assert!(!advise(1, 0.0023).contains("fewer workers"));
}

#[test]
fn more_devices_are_not_advised_once_the_planner_has_shed_some() {
    let advise = |kept: usize| {
        let folder = tempdir().unwrap();
        for rank in 0..3 {
            Log::open(folder.path(), Some(rank)).unwrap().write(span(2, computing(0.1))).unwrap();
        }
        let mut lead = Log::open(folder.path(), Some(0)).unwrap();
        lead.write(Event::Decision { workers: kept, why: String::new() }).unwrap();
        lead.write(span(3, computing(0.1))).unwrap();
        summary(folder.path()).advice(&Record::read(folder.path()).unwrap()).text
    };
    assert!(advise(1).contains("the planner let workers go"));
    assert!(advise(3).contains("more or faster devices"));
}

#[test]
fn only_a_script_is_advised_about_its_dataloader() {
    let advise = |field: &str| {
        let folder = tempdir().unwrap();
        let run = r#""event":"run","command":"","directory":"","host":"","pid":1,"seed":1"#;
        let line = format!(r#"{{{run},{field}"abreast":"0.1.0","time":1}}"#);
        fs::write(folder.path().join("events.jsonl"), line).unwrap();
        let loading = Times { data: 1.0, ..computing(1.0) };
        Log::open(folder.path(), Some(0)).unwrap().write(span(2, loading)).unwrap();
        let record = Record::read(folder.path()).unwrap();
        assert_eq!(record.skipped, 0);
        summary(folder.path()).advice(&record).text
    };
    assert!(advise("").contains("DataLoader"));
    assert!(advise(r#""executable":true,"#).contains("load the next batch on another thread"));
}

#[test]
fn workers_that_never_split_anything_are_told_so() {
    let folder = tempdir().unwrap();
    for rank in 0..2 {
        Recorder::new(folder.path(), rank, "cpu").step();
    }
    let advice = summary(folder.path()).advice(&Record::read(folder.path()).unwrap());
    assert!(advice.text.contains("`abreast.parallel(model)`"), "{advice:?}");
}

#[test]
fn own_time_leaves_the_phase_around_it_and_no_moment_counts_twice() {
    let folder = tempdir().unwrap();
    let recorder = Recorder::new(folder.path(), 0, "cpu");
    let model = |work: &dyn Fn()| {
        recorder.spend(Phase::Model, work);
        recorder.step();
    };
    model(&|| {
        sleep(PAUSE);
        recorder.spent_on_its_own(PAUSE / 4);
    });
    model(&|| {
        recorder.spend(Phase::Own, || {
            sleep(PAUSE);
            recorder.spend(Phase::Exchange, || sleep(PAUSE));
        });
    });
    model(&|| {
        recorder.spend(Phase::Exchange, || sleep(PAUSE));
        sleep(PAUSE);
        recorder.spent_on_its_own(1000 * PAUSE);
    });

    let record = Record::read(folder.path()).unwrap();
    let mut began = record.workers[&0][1].time;
    for (end, Span { seconds, in_model, .. }) in record.spans(0) {
        assert!((seconds.total() - (end - began)).abs() < 1e-4, "{seconds:?}");
        assert!(*in_model <= seconds.compute, "{seconds:?}");
        began = end;
    }
    let spans: Vec<_> = record.spans(0).map(|(_, span)| span).collect();
    let [slivers, nested, excessive] = spans[..] else { panic!("{spans:?}") };
    assert!(slivers.seconds.own == 0.005 && slivers.in_model >= 0.015, "{slivers:?}");
    for Span { seconds, .. } in [nested, excessive] {
        assert!(seconds.own >= 0.02 && seconds.exchange >= 0.02, "{seconds:?}");
    }
}

#[test]
fn more_devices_are_advised_only_where_they_would_save_more_than_abreast_itself_takes() {
    let advise = |workers: usize, own: f64| {
        let folder = tempdir().unwrap();
        for rank in 0..workers {
            let seconds = Times { own, ..computing(1.0 - own) };
            Log::open(folder.path(), Some(rank)).unwrap().write(span(2, seconds)).unwrap();
        }
        summary(folder.path()).advice(&Record::read(folder.path()).unwrap())
    };
    let (large, alone) = (advise(3, 0.4), advise(1, 0.4));
    assert_eq!((large.limit, alone.limit), ("own", "own"));
    for words in ["takes 40% of the time", "more devices won't", "torch.compile", "fewer workers"] {
        assert!(large.text.contains(words), "{large:?}");
    }
    assert!(!alone.text.contains("fewer workers"));
    let text = advise(2, 0.2).text;
    assert!(text.starts_with("80% of the time is compute") && text.contains("not with the 20%"));
    assert!(advise(2, 0.02).text.ends_with("devices would help"));
}
