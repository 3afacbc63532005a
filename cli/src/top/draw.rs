//! Draws `top`'s bars and tables. Colour only repeats what the letters say.

use console::{Color, Style};
use gpushare_api::{
    node::{Attachment, Health, KeptBy, KeptFor},
    share_status::RoomLimit,
};

use super::{
    report::{ContainerRow, GpuRow, Overview},
    team::{BlockedRow, QuotaRow, ShareRow},
};
use crate::terminal::{plain, table, text};

const BAR: u64 = 45;
const USED: char = '█';
const HELD: char = '░';
const EXTERNAL: char = 'x';
const KEPT: char = '-';
const FREE: char = '·';
const COLOURS: [Color; 5] = [Color::Cyan, Color::Yellow, Color::Magenta, Color::Green, Color::Blue];
const LETTERS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The letter and the style that tie a part of a bar to a row of the table.
fn mark(key: Option<usize>) -> (char, Style) {
    match key {
        Some(key) => (LETTERS[key % LETTERS.len()].into(), Style::new().fg(COLOURS[key % COLOURS.len()])),
        None => ('*', Style::new().dim()),
    }
}

fn bar(gpu: &GpuRow) -> String {
    let cells = |gib: u64| (gib * BAR).div_ceil(gpu.shareable_gib.max(1).into()).min(BAR);
    let (mut drawn, mut held) = (String::new(), 0);
    for segment in &gpu.segments {
        let start = cells(held);
        held += u64::from(segment.limit_gib);
        let width = cells(held) - start;
        let used = (width * segment.used_mib).div_ceil(u64::from(segment.limit_gib.max(1)) * 1024);
        let (letter, style) = mark(segment.key);
        if width > 0 {
            let rest: String = (1..width).map(|cell| if cell < used { USED } else { HELD }).collect();
            drawn += &(text(&letter.to_string(), &style.clone().reverse()) + &text(&rest, &style));
        }
    }
    let taken = cells(held + u64::from(gpu.external_gib));
    let unused = if gpu.available_gib < gpu.free_gib { KEPT } else { FREE };
    drawn
        + &text(
            &String::from_iter((cells(held)..BAR).map(|cell| if cell < taken { EXTERNAL } else { unused })),
            &Style::new().dim(),
        )
}

pub(super) fn header(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| text(name, &Style::new().bold())).collect()
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| plain(&value.to_string()))
}

fn percent(percent: Option<u32>) -> String {
    or_dash(percent.map(|percent| format!("{percent}%")))
}

fn gib(mib: Option<u64>) -> String {
    or_dash(mib.map(|mib| format!("{:.1}Gi", mib as f64 / 1024.0)))
}

/// Why the GPU is not open to every pod.
fn kept(gpu: &GpuRow) -> Option<String> {
    let closed = gpu.cordoned.then(|| if gpu.draining { "draining" } else { "cordoned" }.to_owned());
    let owner = gpu.kept_for.as_ref().map(|KeptFor { namespace, share, by }| {
        let share = share.as_ref().map(|share| format!("/{share}")).unwrap_or_default();
        match by {
            KeptBy::Reservation => format!("reserved for {namespace}{share}"),
            KeptBy::Isolation => format!("isolated by {namespace}{share}"),
        }
    });
    closed.into_iter().chain(owner).reduce(|closed, owner| format!("{closed}, {owner}"))
}

pub(super) fn gpus(gpus: &[GpuRow]) -> String {
    let any_kept = gpus.iter().any(|gpu| kept(gpu).is_some());
    let rows = gpus.iter().map(|gpu| {
        let mut health =
            format!("{:?}{}", gpu.health, gpu.message.as_ref().map_or(String::new(), |m| format!(": {m}")));
        if gpu.recent_faults > 0 {
            health += &format!(", {} fault(s) in the last hour", gpu.recent_faults);
        }
        if gpu.faults_repeat {
            health += ", looking for the pod that faults it";
        }
        let style = match gpu.health {
            Health::Healthy if gpu.recent_faults == 0 && !gpu.faults_repeat => Style::new().green(),
            Health::Healthy => Style::new().yellow(),
            _ => Style::new().red(),
        };
        let (name, free) =
            (format!("{}/{}", gpu.node, gpu.index), format!("{}/{}Gi", gpu.available_gib, gpu.shareable_gib));
        let mut row = vec![
            plain(&name),
            plain(&gpu.model),
            bar(gpu),
            free,
            percent(gpu.utilization_percent),
            format!("{}/{}", gpu.contexts, gpu.max_contexts),
            text(&health, &style),
        ];
        row.extend(any_kept.then(|| kept(gpu).map_or("-".into(), |kept| text(&kept, &Style::new().yellow()))));
        row
    });
    let others = gpus.iter().flat_map(|gpu| &gpu.segments).any(|segment| segment.key.is_none());
    let mut legend =
        format!("{USED} used  {HELD} held  {FREE} free{}", if others { "  * other namespaces" } else { "" });
    if gpus.iter().any(|gpu| gpu.external_gib > 0) {
        legend += &format!("  {EXTERNAL} outside shares");
    }
    let mut titles = header(&["GPU", "MODEL", "MEMORY", "FREE", "UTIL", "CONTEXTS", "HEALTH"]);
    if gpus.iter().any(|gpu| gpu.available_gib < gpu.free_gib) {
        legend += &format!("  {KEPT} kept");
    }
    if any_kept {
        titles.extend(header(&["KEPT"]));
    }
    titles[2] += &text(&format!(" {legend}"), &Style::new().dim());
    table(&[titles].into_iter().chain(rows).collect::<Vec<_>>())
}

pub(super) fn pod(entry: &ContainerRow) -> Vec<String> {
    let (letter, style) = mark(entry.key);
    let place = match (entry.gpu_index, &entry.gpu) {
        (Some(index), _) => plain(&format!("{}/{index}:", entry.node)) + &text(&letter.to_string(), &style),
        (None, Some(uuid)) => plain(&format!("{}/{uuid:.12}", entry.node)),
        (None, None) => plain(&entry.node),
    };
    let alarm = |holds| if holds { Style::new().red() } else { Style::new() };
    let is_tight = entry.limit_gib.is_some_and(|limit| entry.suggested_gib > Some(limit));
    vec![
        plain(&entry.namespace),
        if entry.key.is_some() { text(&entry.pod, &style) } else { plain(&entry.pod) },
        plain(&entry.container),
        or_dash(entry.share.as_ref()),
        place,
        gib(entry.used_mib),
        gib(entry.peak_mib),
        entry.limit_gib.map_or("whole".into(), |gib| format!("{gib}Gi")),
        text(&or_dash(entry.suggested_gib.map(|gib| format!("{gib}Gi"))), &alarm(is_tight)),
        percent(entry.compute_limit_percent) + if entry.compute_burst { "+burst" } else { "" },
        percent(entry.busy_percent),
        match entry.quarantine {
            _ if entry.blocked.is_some() => text("Blocked", &alarm(true)),
            Some(quarantine) => text(&format!("{quarantine:?}"), &alarm(true)),
            None => {
                text(&or_dash(entry.mps.map(|mps| format!("{mps:?}"))), &alarm(entry.mps == Some(Attachment::Outside)))
            }
        },
    ]
}

fn share(share: &ShareRow) -> Vec<String> {
    let room = share.room_for_pods.map(|pods| match (pods, share.room_limited_by) {
        (_, Some(RoomLimit::Quota)) => format!("{pods} (quota)"),
        (10.., Some(RoomLimit::IsolatedGpus)) => format!("{pods}+ (isolated GPUs)"),
        (_, Some(RoomLimit::IsolatedGpus)) => format!("{pods} (isolated GPUs)"),
        (10.., _) => format!("{pods}+"),
        _ => pods.to_string(),
    });
    let message = share.message.as_ref().map(|message| plain(&format!(": {message}"))).unwrap_or_default();
    vec![
        plain(&share.namespace),
        plain(&share.name),
        format!("{}Gi", share.memory_gib),
        or_dash(share.largest_free_gib.map(|gib| format!("{gib}Gi"))),
        or_dash(room),
        or_dash(share.reason.as_ref()) + &message,
    ]
}

fn quota(quota: &QuotaRow) -> Vec<String> {
    let QuotaRow { namespace, name, resource, used, hard } = quota;
    vec![plain(namespace), plain(name), plain(resource), or_dash(used.as_ref()), plain(hard)]
}

fn blocked(BlockedRow { namespace, share, workload }: &BlockedRow) -> Vec<String> {
    let why = text(&workload.reason, &Style::new().yellow()) + &plain(&format!(": {}", workload.message));
    vec![plain(namespace), plain(&format!("{}/{}", workload.kind, workload.name)), plain(share), why]
}

pub fn report(report: &Overview) -> String {
    // As in kubectl, the first column is there only with -A.
    let listing = |titles: &[&str], rows: Vec<Vec<String>>| {
        let rows = [header(titles)].into_iter().chain(rows);
        table(&rows.map(|mut row| row.split_off(report.namespace.is_some().into())).collect::<Vec<_>>())
    };
    let mut sections = Vec::new();
    if !report.gpus.is_empty() {
        sections.push(gpus(&report.gpus));
    }
    sections.push(match &report.namespace {
        Some(name) if report.pods.is_empty() => plain(&format!("No pod of the namespace {name} is on a GPU.")) + "\n",
        None if report.pods.is_empty() => "No pod is on a GPU.\n".into(),
        _ => listing(
            &[
                "NAMESPACE",
                "POD",
                "CONTAINER",
                "SHARE",
                "GPU",
                "USED",
                "PEAK",
                "LIMIT",
                "SUGGESTED",
                "COMPUTE",
                "BUSY",
                "MPS",
            ],
            report.pods.iter().map(pod).collect(),
        ),
    });
    if !report.waiting.is_empty() {
        let rows = report.waiting.iter().map(|entry| {
            let why = text(&entry.reason, &Style::new().yellow()) + &plain(&format!(": {}", entry.message));
            vec![plain(&entry.namespace), plain(&entry.pod), or_dash(entry.share.as_ref()), why]
        });
        sections.push(listing(&["NAMESPACE", "WAITING", "SHARE", "REASON"], rows.collect()));
    }
    let team = &report.team;
    let mut add = |titles: &[&str], rows: Vec<_>| sections.extend((!rows.is_empty()).then(|| listing(titles, rows)));
    add(&["NAMESPACE", "WORKLOAD", "SHARE", "REASON"], team.blocked_workloads.iter().map(blocked).collect());
    // For all namespaces, the bars already show the room.
    let shares = team.shares.iter().filter(|_| report.namespace.is_some()).map(share);
    add(&["NAMESPACE", "SHARE", "MEMORY", "LARGEST FREE", "ROOM FOR PODS", "STATUS"], shares.collect());
    add(&["NAMESPACE", "QUOTA", "RESOURCE", "USED", "HARD"], team.quotas.iter().map(quota).collect());
    if !report.notes.is_empty() {
        sections.push(report.notes.iter().map(|note| plain(note) + "\n").collect());
    }
    sections.join("\n")
}

#[cfg(test)]
mod tests {
    use console::strip_ansi_codes;
    use gpushare_api::{
        GpuNode,
        node::{Gpu, GpuNodeStatus, Tenant},
    };
    use serde_json::json;

    use super::*;

    fn with(shareable_gib: u32, tenants: &[(&str, Option<u32>, u64)]) -> Overview {
        let tenants = tenants.iter().map(|&(namespace, limit_gib, used_mib)| Tenant {
            namespace: namespace.into(),
            pod: format!("of-{namespace}"),
            limit_gib,
            used_mib,
            ..Tenant::default()
        });
        let gpu = Gpu { shareable_gib, model: "X\x1b[2J".into(), tenants: tenants.collect(), ..Gpu::default() };
        let mut node = GpuNode::new("n", Default::default());
        node.status = Some(GpuNodeStatus { gpus: vec![gpu], ..GpuNodeStatus::default() });
        Overview::of_nodes(&[node], Ok(Vec::new()), Some("ours"))
    }

    fn drawn(report: &Overview) -> String {
        strip_ansi_codes(&bar(&report.gpus[0])).into_owned()
    }

    #[test]
    fn each_tenant_has_its_part_of_the_bar() {
        let three = with(15, &[("ours", Some(4), 2048), ("theirs", Some(2), 0), ("ours", Some(1), 9000)]);
        assert_eq!(drawn(&three), format!("A█████░░░░░░*░░░░░B██{}", "·".repeat(24)));
        assert_eq!(drawn(&with(15, &[("ours", None, 0)])), format!("A{}", "░".repeat(44)));
    }

    #[test]
    fn the_bar_keeps_its_length_however_the_gpu_is_held() {
        for (shareable, count) in [(0, 0), (0, 2), (15, 20), (139, 48), (139, 139)] {
            assert_eq!(drawn(&with(shareable, &vec![("ours", Some(1), 700); count])).chars().count() as u64, BAR);
        }
    }

    #[test]
    fn a_gpu_that_is_kept_from_the_viewer_is_not_shown_as_free() {
        let gpu = |index, kept_for| Gpu { index, shareable_gib: 15, free_gib: 15, kept_for, ..Gpu::default() };
        let isolated = KeptFor { namespace: "theirs".into(), share: Some("s".into()), by: KeptBy::Isolation };
        let settings = json!({"gpus": [{"index": 1, "reservedFor": "ours"}, {"index": 2, "drain": true}]});
        let mut node = GpuNode::new("n", serde_json::from_value(settings).unwrap());
        let gpus = vec![gpu(0, Some(isolated)), gpu(1, None), gpu(2, None), gpu(3, None)];
        node.status = Some(GpuNodeStatus { gpus, ..GpuNodeStatus::default() });
        let seen_by = |namespace| Overview::of_nodes(std::slice::from_ref(&node), Ok(Vec::new()), namespace);
        let available = |namespace| Vec::from_iter(seen_by(namespace).gpus.iter().map(|gpu| gpu.available_gib));
        assert_eq!((available(Some("ours")), available(None)), (vec![0, 15, 0, 15], vec![0, 0, 0, 15]));

        let picture = strip_ansi_codes(&report(&seen_by(Some("ours")))).into_owned();
        let expected = [
            ("-", " 0/15Gi", "isolated by theirs/s"),
            ("·", "15/15Gi", "reserved for ours"),
            ("-", " 0/15Gi", "draining"),
        ];
        for (line, (fill, free, kept)) in picture.lines().skip(1).zip(expected) {
            assert!(line.contains(&fill.repeat(45)) && line.contains(free) && line.ends_with(kept), "{line}");
        }
    }

    #[test]
    fn other_namespaces_are_drawn_but_not_named() {
        let picture = report(&with(15, &[("ours", Some(4), 2048), ("theirs", Some(2), 0)]));
        assert!(picture.contains("of-ours") && !picture.contains("theirs"), "{picture}");
        assert!(picture.contains(r"X\u{1b}[2J"), "{picture}");
    }
}
